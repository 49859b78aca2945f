#include "loader/objects.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__x86_64__)
enum { CALL_SLOT = R_X86_64_JUMP_SLOT, ADDRESS_SLOT = R_X86_64_GLOB_DAT, DATA_SLOT = R_X86_64_64 };
#else
enum {
    CALL_SLOT = R_AARCH64_JUMP_SLOT,
    ADDRESS_SLOT = R_AARCH64_GLOB_DAT,
    DATA_SLOT = R_AARCH64_ABS64
};
#endif

struct walk {
    bool (*visit)(const struct object *, void *);
    void *context;
};

static void read_dynamic(struct object *object, const Elf64_Dyn *entry) {
    for (; entry->d_tag != DT_NULL; entry++) {
        /* The loader relocates these addresses only where the section is writable. */
        uintptr_t value = entry->d_un.d_ptr;
        void *address = (void *)(value < object->base ? object->base + value : value);
        switch (entry->d_tag) {
        case DT_SYMTAB:
            object->symbols = address;
            break;
        case DT_STRTAB:
            object->strings = address;
            break;
        case DT_GNU_HASH:
            object->gnu_hash = address;
            break;
        case DT_HASH:
            object->sysv_hash = address;
            break;
        case DT_JMPREL:
        case DT_RELA:
            object->relocations[entry->d_tag == DT_RELA] = address;
            break;
        case DT_PLTRELSZ:
        case DT_RELASZ:
            object->relocation_bytes[entry->d_tag == DT_RELASZ] = value;
            break;
        }
    }
}

static int visit_one(struct dl_phdr_info *info, size_t size UNUSED, void *context) {
    struct walk *walk = context;
    struct object object = {.path = info->dlpi_name,
                            .base = info->dlpi_addr,
                            .headers = info->dlpi_phdr,
                            .header_count = info->dlpi_phnum};
    for (size_t i = 0; i < object.header_count; i++)
        if (object.headers[i].p_type == PT_DYNAMIC)
            read_dynamic(&object, (const Elf64_Dyn *)(object.base + object.headers[i].p_vaddr));
    return object.symbols != NULL && walk->visit(&object, walk->context);
}

bool each_object(bool (*visit)(const struct object *, void *), void *context) {
    struct walk walk = {visit, context};
    return dl_iterate_phdr(visit_one, &walk) != 0;
}

static const Elf64_Phdr *program_header_at(const struct object *object, const void *address,
                                           uint32_t type) {
    for (size_t i = 0; i < object->header_count; i++) {
        const Elf64_Phdr *header = &object->headers[i];
        if (header->p_type == type &&
            (uintptr_t)address - object->base - header->p_vaddr < header->p_memsz)
            return header;
    }
    return NULL;
}

bool object_contains(const struct object *object, const void *address) {
    return program_header_at(object, address, PT_LOAD) != NULL;
}

struct search {
    const void *address;
    struct object *found;
};

static bool keep_if_containing(const struct object *object, void *context) {
    struct search *search = context;
    if (!object_contains(object, search->address))
        return false;
    *search->found = *object;
    return true;
}

bool object_at(const void *address, struct object *found) {
    struct search search = {address, found};
    return each_object(keep_if_containing, &search);
}

static bool defines(const struct object *object, uint32_t index, const char *name) {
    const Elf64_Sym *symbol = &object->symbols[index];
    return symbol->st_shndx != SHN_UNDEF && strcmp(object->strings + symbol->st_name, name) == 0;
}

static Elf64_Sym *gnu_lookup(const struct object *object, const char *name) {
    uint32_t hash = 5381;
    for (const char *letter = name; *letter != '\0'; letter++)
        hash = hash * 33 + (unsigned char)*letter;
    uint32_t bucket_count = object->gnu_hash[0], first = object->gnu_hash[1];
    const uint32_t *buckets = object->gnu_hash + 4 + 2 * object->gnu_hash[2];
    uint32_t index = bucket_count != 0 ? buckets[hash % bucket_count] : 0;
    for (; index != 0; index++) {
        uint32_t link = buckets[bucket_count + index - first];
        if ((link | 1) == (hash | 1) && defines(object, index, name))
            return &object->symbols[index];
        if (link & 1)
            break;
    }
    return NULL;
}

Elf64_Sym *object_symbol(const struct object *object, const char *name) {
    if (object->gnu_hash != NULL)
        return gnu_lookup(object, name);
    for (uint32_t i = 0; object->sysv_hash != NULL && i < object->sysv_hash[1]; i++)
        if (defines(object, i, name))
            return &object->symbols[i];
    return NULL;
}

void *object_lookup(const struct object *object, const char *name) {
    const Elf64_Sym *symbol = object_symbol(object, name);
    return symbol != NULL ? (void *)(object->base + symbol->st_value) : NULL;
}

void each_import(const struct object *object, import_visitor *visit, void *context) {
    for (int table = 0; table < 2; table++) {
        for (size_t i = 0; i < object->relocation_bytes[table] / sizeof(Elf64_Rela); i++) {
            const Elf64_Rela *relocation = &object->relocations[table][i];
            uint32_t type = ELF64_R_TYPE(relocation->r_info);
            if (type != CALL_SLOT && type != ADDRESS_SLOT && type != DATA_SLOT)
                continue;
            const Elf64_Sym *symbol = &object->symbols[ELF64_R_SYM(relocation->r_info)];
            visit(object, object->strings + symbol->st_name,
                  (void **)(object->base + relocation->r_offset), context);
        }
    }
}

static int protection_of(const struct object *object, const void *place, uintptr_t page_bytes) {
    /* The loader makes only the whole pages of this range read-only. */
    const Elf64_Phdr *relro = program_header_at(object, place, PT_GNU_RELRO);
    if (relro != NULL &&
        (uintptr_t)place < ((object->base + relro->p_vaddr + relro->p_memsz) & -page_bytes))
        return PROT_READ;
    uint32_t flags = program_header_at(object, place, PT_LOAD)->p_flags;
    return PROT_READ | (flags & PF_W ? PROT_WRITE : 0) | (flags & PF_X ? PROT_EXEC : 0);
}

bool object_write(const struct object *object, void *place, uintptr_t value) {
    uintptr_t page_bytes = (uintptr_t)sysconf(_SC_PAGESIZE);
    void *page = (void *)((uintptr_t)place & -page_bytes);
    int protection = protection_of(object, place, page_bytes);
    bool read_only = !(protection & PROT_WRITE);
    if (read_only && mprotect(page, page_bytes, protection | PROT_WRITE) != 0)
        return false;
    __atomic_store_n((uintptr_t *)place, value, __ATOMIC_RELEASE);
    if (read_only)
        mprotect(page, page_bytes, protection);
    return true;
}
