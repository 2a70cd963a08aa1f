#!/usr/bin/env bash
# Usage: unpack-llvm.sh VERSION ROOT HOST_LIBDIR
#
# Unpacks a clang and a Flang that are too new for Debian 12 from Debian's unstable suite, with the C library that they
# run on. Nothing is installed. What they build runs on this system's C library, and on the libomp in HOST_LIBDIR.
set -euo pipefail
version=$1 root=$2 host=$3
llvm=$root/usr/lib/llvm-$version system=$root/usr/lib/x86_64-linux-gnu

rm -rf "$root"
mkdir -p "$root"/{apt/lists/partial,apt/parts,bin,lib}
cd "$root/apt"
# shellcheck disable=SC2016 # apt fills this in
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Codename: bookworm' | sed -n 1p)
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror sid main" >sources.list
apt=(apt-get -qq -o "Dir::Etc::sourcelist=$PWD/sources.list" -o "Dir::Etc::sourceparts=$PWD/parts"
  -o "Dir::State::Lists=$PWD/lists" -o Dir::Cache::pkgcache= -o Dir::Cache::srcpkgcache= -o "APT::Sandbox::User=$(id -un)")
"${apt[@]}" update
"${apt[@]}" -t sid download {clang,clang-tools,flang,llvm,libmlir,liboffload}-"$version" "llvm-$version-linker-tools" \
  {libclang-common,libflang,liboffload,libomp}-"$version-dev" {libclang-cpp,libllvm}"$version" \
  libc6 libstdc++6 libgcc-s1 libxml2-16 libz3-4 libedit2 libffi8 libzstd1 zlib1g libbsd0 libmd0 libtinfo6 libquadmath0
# Flang's tools and libraries for compiler writers are most of its gigabyte.
for package in ./*.deb; do
  dpkg-deb --fsys-tarfile "$package" | tar -x -C "$root" --wildcards --exclude='*/lib/lib[A-Z]*.a' --exclude='*/lib/libflang[A-Z]*.a' \
    --exclude='*/bin/bbc*' --exclude='*/bin/fir-*' --exclude='*/bin/tco*' --exclude='*/bin/f18-*'
done
cd "$root"
rm -r apt

python3 -m pip install --quiet --target pip patchelf
relink() { pip/bin/patchelf --force-rpath --set-rpath "$llvm/lib:$system" "${@:2}" "$(realpath "$1")"; }
for tool in clang flang clang-linker-wrapper clang-nvlink-wrapper llvm-offload-binary llvm-objcopy; do
  relink "$llvm/bin/$tool" --set-interpreter "$system/ld-linux-x86-64.so.2"
done
for library in "$system/libLLVM.so.$version".* "$llvm"/lib/lib{clang-cpp,MLIR}.so."$version".*; do relink "$library"; done

# Flang's runtime asks for the functions that a newer C library has for C23's number syntax.
for function in strtol strtoll strtoul strtoull; do
  echo ".globl __isoc23_$function; .hidden __isoc23_$function; __isoc23_$function: jmp $function@PLT"
done | cc -c -x assembler -Wa,--noexecstack -o lib/older-libc.o -
ar rs "$llvm/lib/clang/$version"/lib/*/libflang_rt.runtime.a lib/older-libc.o
ln -s "$llvm"/lib/{libomptarget.so,clang} "$host/libomp.so" lib/
for driver in clang++ flang clang; do
  cat >"bin/$driver" <<END
#!/bin/sh
PATH=\$PATH:$llvm/bin LIBRARY_PATH=$root/lib exec $llvm/bin/$driver -Qunused-arguments "\$@" -L$root/lib -Wl,--allow-shlib-undefined
END
  chmod +x "bin/$driver"
done
