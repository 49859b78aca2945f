#!/bin/sh
# Builds MPICH with MPI_T events and pvars, which no stock build has, from Debian's source package.
# Usage: build-mpich.sh PREFIX. A finished build in PREFIX is kept. JOBS sets make's parallelism.
set -eu

mkdir -p "$1"
prefix=$(cd "$1" && pwd)
[ -e "$prefix/built" ] && exit 0

needed="dpkg-dev libfabric-dev libhwloc-dev libpsm-infinipath1-dev libpsm2-dev librdmacm-dev"
# shellcheck disable=SC2086
if ! dpkg -s $needed >/dev/null 2>&1; then
    echo "Building MPICH needs Debian's packages. Run: apt-get install $needed" >&2
    exit 1
fi

work=$prefix/work
rm -rf "$work"
mkdir -p "$work/lists/partial" "$work/sources" "$work/cache"
cd "$work"

# apt gets lists of its own here, so that the system's need no source entries and stay as they are.
for file in /etc/apt/sources.list.d/debian.sources /etc/apt/sources.list; do
    [ -e "$file" ] || continue
    sed -e 's/^Types:.*/Types: deb-src/' -e 's/^deb /deb-src /' "$file" >"sources/${file##*/}"
done
apt() {
    apt-get -qq -o Dir::Etc::SourceList=/dev/null -o Dir::Etc::SourceParts="$work/sources" \
        -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work/cache" "$@"
}
apt update
apt source mpich

cd mpich-*/
echo "Building MPICH takes several minutes. The log is $work/log" >&2
{
    # mpi4py's wheel does not load without the MPI_File functions, so ROMIO stays in.
    ./configure --prefix="$prefix" --enable-mpit-events --enable-mpit-pvars=all --enable-qmpi \
        --with-device=ch4:ofi --with-libfabric=/usr --with-hwloc=/usr \
        --with-datatype-engine=dataloop --disable-fortran --disable-cxx --with-file-system=ufs \
        --disable-static --enable-fast=O0
    make -j "${JOBS:-$(nproc)}"
    make install
} >"$work/log" 2>&1

cd "$prefix"
rm -rf "$work"
touch built
