/* Reads a binary's .eh_frame out of the rank's memory: DWARF 4, section 6.4, with the changes of
 * the Linux Standard Base. */
#include <stdlib.h>
#include <string.h>

#include "sampler/remote/native.h"

enum { CACHED_RULES = 2048, LONGEST_ENTRY = 1 << 16, MOST_REMEMBERED = 8 };
/* Encodings of pointers, and the operations that compilers use in expressions. */
enum { PC_RELATIVE = 0x10, UNSIGNED_4 = 0x03, INDEX_ENTRIES = 0x3b };
enum { OP_DEREF = 0x06, OP_BREG0 = 0x70 };

struct cached_rule {
    uint64_t pc, binary;
    bool found;
    struct rule rule;
};

/* Reads past the end give zeros. `address` is that of `next` in the rank. */
struct cursor {
    const uint8_t *next, *end;
    uint64_t address;
};

/* What a CIE says for all functions that use it. */
struct common {
    uint64_t code_factor, data_factor;
    uint8_t encoding;
    bool has_augmentation;
    struct rule initial;
};

static struct cursor take(struct cursor *cursor, uint64_t bytes) {
    uint64_t left = (uint64_t)(cursor->end - cursor->next);
    bytes = bytes < left ? bytes : left;
    struct cursor part = {cursor->next, cursor->next + bytes, cursor->address};
    cursor->next += bytes;
    cursor->address += bytes;
    return part;
}

static uint64_t fixed(struct cursor *cursor, size_t bytes) {
    struct cursor part = take(cursor, bytes);
    uint64_t value = 0;
    memcpy(&value, part.next, (size_t)(part.end - part.next));
    return value;
}

static uint64_t leb128(struct cursor *cursor, bool is_signed) {
    uint64_t value = 0, byte;
    int shift = 0;
    do {
        byte = fixed(cursor, 1);
        value |= (byte & 127) << shift;
        shift += 7;
    } while (byte & 128 && shift < 64);
    return is_signed && byte & 64 && shift < 64 ? value | UINT64_MAX << shift : value;
}

static uint64_t pointer(struct cursor *cursor, uint8_t encoding) {
    uint64_t base = (encoding & 0x70) == PC_RELATIVE ? cursor->address : 0;
    switch (encoding & 15) {
    case 1:
    case 9:
        return base + leb128(cursor, encoding & 8);
    case 2:
        return base + fixed(cursor, 2);
    case 3:
        return base + fixed(cursor, 4);
    case 10:
        return base + (uint64_t)(int16_t)fixed(cursor, 2);
    case 11:
        return base + (uint64_t)(int32_t)fixed(cursor, 4);
    default:
        return base + fixed(cursor, 8);
    }
}

static struct place place(enum how how, uint64_t base, uint64_t offset) {
    return (struct place){base < REGISTERS ? how : UNKNOWN, (uint8_t)base, (int32_t)offset};
}

/* Knows the expressions of realigned stacks, of signal frames and of the procedure linkage table.
 */
static struct place expression(struct cursor *cursor, bool is_cfa, uint64_t pc) {
    static const uint8_t linkage[] = {0x80, 0, 0x3f, 0x1a, 0x3b, 0x2a, 0x33, 0x24, 0x22};
    struct cursor text = take(cursor, leb128(cursor, false));
    uint64_t base = fixed(&text, 1) - OP_BREG0, offset = leb128(&text, true);
    size_t left = (size_t)(text.end - text.next);
    if (is_cfa && left == sizeof linkage && memcmp(text.next, linkage, left) == 0)
        return place(REGISTER_PLUS, base, offset + (pc % 16 >= 11 ? 8 : 0));
    if (left == 0)
        return place(is_cfa ? REGISTER_PLUS : AT_REGISTER, base, offset);
    return place(is_cfa && left == 1 && *text.next == OP_DEREF ? AT_REGISTER : UNKNOWN, base,
                 offset);
}

static void set(struct rule *rule, uint64_t number, struct place value) {
    if (number < REGISTERS)
        rule->registers[number] = value;
}

/* Carries out the instructions that lead up to `pc`. False at one that is not known. */
static bool run(struct cursor text, const struct common *common, uint64_t pc, struct rule *rule) {
    struct rule remembered[MOST_REMEMBERED];
    int depth = 0;
    for (uint64_t at = rule->function; text.next < text.end && at <= pc;) {
        uint64_t code = fixed(&text, 1), number = code & 63;
        code = code >= 0x40 ? code & 0xc0 : code;
        /* These name a register first. */
        if ((code >= 0x05 && code <= 0x09) || code == 0x0c || code == 0x0d ||
            (code >= 0x10 && code <= 0x16 && code != 0x13))
            number = leb128(&text, false);
        switch (code) {
        case 0x00: /* nop */
        case 0x2d: /* AARCH64_negate_ra_state */
            break;
        case 0x40: /* advance_loc */
            at += number * common->code_factor;
            break;
        case 0x02: /* advance_loc1, 2 and 4 */
        case 0x03:
        case 0x04:
            at += fixed(&text, (size_t)1 << (code - 2)) * common->code_factor;
            break;
        case 0x80: /* offset, offset_extended and offset_extended_sf */
        case 0x05:
        case 0x11:
            set(rule, number, place(AT_CFA, 0, leb128(&text, code == 0x11) * common->data_factor));
            break;
        case 0xc0: /* restore and restore_extended */
        case 0x06:
            set(rule, number, common->initial.registers[number % REGISTERS]);
            break;
        case 0x07: /* undefined and same_value */
        case 0x08:
            set(rule, number, place(code == 0x07 ? UNDEFINED : SAME, 0, 0));
            break;
        case 0x09: /* register */
            set(rule, number, place(REGISTER_PLUS, leb128(&text, false), 0));
            break;
        case 0x0a: /* remember_state */
            if (depth == MOST_REMEMBERED)
                return false;
            remembered[depth++] = *rule;
            break;
        case 0x0b: /* restore_state */
            if (depth == 0)
                return false;
            *rule = remembered[--depth];
            break;
        case 0x0c: /* def_cfa */
            rule->cfa = place(REGISTER_PLUS, number, leb128(&text, false));
            break;
        case 0x12: /* def_cfa_sf */
            rule->cfa = place(REGISTER_PLUS, number, leb128(&text, true) * common->data_factor);
            break;
        case 0x0d: /* def_cfa_register */
            rule->cfa = place(REGISTER_PLUS, number, (uint64_t)rule->cfa.offset);
            break;
        case 0x0e: /* def_cfa_offset */
            rule->cfa.offset = (int32_t)leb128(&text, false);
            break;
        case 0x13: /* def_cfa_offset_sf */
            rule->cfa.offset = (int32_t)(leb128(&text, true) * common->data_factor);
            break;
        case 0x0f: /* def_cfa_expression */
            rule->cfa = expression(&text, true, pc);
            break;
        case 0x10: /* expression */
            set(rule, number, expression(&text, false, pc));
            break;
        case 0x16: /* val_expression */
            take(&text, leb128(&text, false));
            set(rule, number, place(UNKNOWN, 0, 0));
            break;
        case 0x2e: /* GNU_args_size */
            leb128(&text, false);
            break;
        default:
            return false;
        }
    }
    return true;
}

static bool read_entry(const struct process *process, uint64_t address, uint8_t *buffer,
                       struct cursor *entry) {
    uint32_t bytes;
    if (!read_memory(process, address, &bytes, sizeof bytes) || bytes > LONGEST_ENTRY)
        return false;
    *entry = (struct cursor){buffer, buffer + bytes, address + sizeof bytes};
    return read_memory(process, entry->address, buffer, bytes);
}

static bool read_common(const struct process *process, uint64_t address, struct common *common) {
    static uint8_t buffer[LONGEST_ENTRY];
    struct cursor entry;
    *common = (struct common){.initial.cfa.how = UNKNOWN};
    if (!read_entry(process, address, buffer, &entry) || fixed(&entry, 4) != 0)
        return false;
    uint64_t version = fixed(&entry, 1);
    struct cursor letters = entry;
    while (fixed(&entry, 1) != '\0') {
    }
    common->code_factor = leb128(&entry, false);
    common->data_factor = leb128(&entry, true);
    uint64_t return_register = version == 1 ? fixed(&entry, 1) : leb128(&entry, false);
    common->initial.return_register = (uint8_t)return_register;
    common->has_augmentation = fixed(&letters, 1) == 'z';
    struct cursor data = take(&entry, common->has_augmentation ? leb128(&entry, false) : 0);
    for (uint64_t letter; common->has_augmentation && (letter = fixed(&letters, 1)) != '\0';) {
        uint8_t encoding = strchr("RPL", (int)letter) != NULL ? (uint8_t)fixed(&data, 1) : 0;
        common->encoding = letter == 'R' ? encoding : common->encoding;
        common->initial.is_signal_frame |= letter == 'S';
        if (letter == 'P')
            pointer(&data, encoding);
    }
    return return_register < REGISTERS && run(entry, common, UINT64_MAX, &common->initial);
}

/* The address of the FDE of the last function that begins no later than `pc`, or 0. */
static uint64_t search_index(const struct process *process, uint64_t index, uint64_t pc) {
    struct {
        uint8_t version, pointer_encoding, count_encoding, entry_encoding;
        uint32_t frames, count;
    } head;
    if (index == 0 || !read_memory(process, index, &head, sizeof head) ||
        head.count_encoding != UNSIGNED_4 || head.entry_encoding != INDEX_ENTRIES)
        return 0;
    uint64_t found = 0;
    for (uint64_t low = 0, high = head.count; low < high;) {
        int32_t entry[2];
        uint64_t middle = (low + high) / 2;
        if (!read_memory(process, index + sizeof head + middle * sizeof entry, entry, sizeof entry))
            return 0;
        if (index + (uint64_t)entry[0] <= pc) {
            found = index + (uint64_t)entry[1];
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return found;
}

static bool find_rule(const struct process *process, uint64_t index, uint64_t pc,
                      struct rule *rule) {
    static uint8_t buffer[LONGEST_ENTRY];
    struct cursor entry;
    struct common common;
    uint64_t address = search_index(process, index, pc);
    if (address == 0 || !read_entry(process, address, buffer, &entry) ||
        !read_common(process, address + 4 - fixed(&entry, 4), &common))
        return false;
    *rule = common.initial;
    rule->function = pointer(&entry, common.encoding);
    if (pc - rule->function >= pointer(&entry, common.encoding & 15))
        return false;
    take(&entry, common.has_augmentation ? leb128(&entry, false) : 0);
    return run(entry, &common, pc, rule);
}

const struct rule *rule_at(struct process *process, const struct binary *binary, uint64_t pc) {
    if (process->rules == NULL &&
        (process->rules = calloc(CACHED_RULES, sizeof *process->rules)) == NULL)
        return NULL;
    struct cached_rule *entry = &process->rules[spread(pc) % CACHED_RULES];
    if (entry->pc != pc || entry->binary != binary->id) {
        *entry = (struct cached_rule){pc, binary->id};
        entry->found = find_rule(process, binary->frame_index, pc, &entry->rule);
    }
    return entry->found ? &entry->rule : NULL;
}
