#include "loader/files.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct file {
    char *bytes;
    size_t size;
};

struct symbol_table {
    const Elf64_Sym *symbols;
    size_t count;
    const char *strings;
    size_t string_bytes;
};

/* Empty if the file cannot be read, and unmapping that does nothing. */
static struct file map_file(const char *path) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        return (struct file){0};
    size_t size = (size_t)lseek(descriptor, 0, SEEK_END);
    void *bytes = mmap(NULL, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    close(descriptor);
    return bytes != MAP_FAILED ? (struct file){bytes, size} : (struct file){0};
}

static const void *part(struct file file, uint64_t offset, uint64_t size) {
    return file.bytes != NULL && offset <= file.size && size <= file.size - offset
               ? file.bytes + offset
               : NULL;
}

static struct symbol_table table_of(struct file file, uint32_t type) {
    const Elf64_Ehdr *header = part(file, 0, sizeof *header);
    if (header == NULL || memcmp(header->e_ident, ELFMAG, SELFMAG) != 0)
        return (struct symbol_table){0};
    const Elf64_Shdr *sections = part(file, header->e_shoff, header->e_shnum * sizeof *sections);
    for (size_t i = 0; sections != NULL && i < header->e_shnum; i++) {
        if (sections[i].sh_type != type || sections[i].sh_link >= header->e_shnum)
            continue;
        const Elf64_Shdr *names = &sections[sections[i].sh_link];
        struct symbol_table table = {part(file, sections[i].sh_offset, sections[i].sh_size),
                                     sections[i].sh_size / sizeof(Elf64_Sym),
                                     part(file, names->sh_offset, names->sh_size), names->sh_size};
        if (table.symbols != NULL && table.strings != NULL)
            return table;
    }
    return (struct symbol_table){0};
}

void *find_function(const struct object *object, const char *name) {
    void *found = object_lookup(object, name);
    if (found != NULL)
        return found;
    struct file file = map_file(object->path[0] != '\0' ? object->path : "/proc/self/exe");
    struct symbol_table table = table_of(file, SHT_SYMTAB);
    size_t length = strlen(name) + 1;
    for (size_t i = 0; found == NULL && i < table.count; i++) {
        const Elf64_Sym *symbol = &table.symbols[i];
        if (ELF64_ST_TYPE(symbol->st_info) == STT_FUNC && symbol->st_shndx != SHN_UNDEF &&
            symbol->st_name + length <= table.string_bytes &&
            memcmp(table.strings + symbol->st_name, name, length) == 0)
            found = (void *)(object->base + symbol->st_value);
    }
    munmap(file.bytes, file.size);
    return found;
}

const char *foreign_abi_of_file(const char *path, const char *own) {
    static const char *const signs[][2] = {{"libmpi_abi.so", "mpi_abi"},
                                           {"libmpi.so.40", "openmpi"},
                                           {"ompi_mpi_", "openmpi"},
                                           {"libmpi.so.12", "mpich"},
                                           {"libmpich.so", "mpich"}};
    struct file file = map_file(path);
    struct symbol_table table = table_of(file, SHT_DYNSYM);
    const char *abi = NULL;
    for (size_t i = 0; abi == NULL && table.count > 0 && i < sizeof signs / sizeof *signs; i++)
        if (strcmp(signs[i][1], own) != 0 &&
            memmem(table.strings, table.string_bytes, signs[i][0], strlen(signs[i][0])) != NULL)
            abi = signs[i][1];
    munmap(file.bytes, file.size);
    return abi;
}
