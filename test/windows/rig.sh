#!/usr/bin/env bash
# Builds, in the folder $1, whatever is still missing of: Wine, Windows Node, PowerShell 7, Python and a native git.exe.
# Needs Debian 12, root and micromamba. The first time takes several minutes and 2.4 GB.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
rig=$1

install_packages() {
  dpkg -s "$@" >/dev/null 2>&1 && return
  apt-get -qq update
  DEBIAN_FRONTEND=noninteractive apt-get -qq install -y --no-install-recommends "$@"
}

# Node 24 for Windows crashes under Wine 8.
install_node_and_powershell() {
  MAMBA_ROOT_PREFIX=$rig/mamba micromamba create -y -q -p "$rig/env" --platform win-64 -c conda-forge \
    nodejs=22.22.2 powershell=7.5.4
}

# Before 3.12, Python reads a .pth file in the system's code page.
install_python() {
  MAMBA_ROOT_PREFIX=$rig/mamba micromamba create -y -q -p "$rig/python" --platform win-64 -c conda-forge python=3.11
}

# PowerShell 7 goes where Windows keeps 5.1, so the product needs no test switch.
make_prefix() {
  local folder=$rig/prefix/drive_c/windows/system32/WindowsPowerShell/v1.0
  bash "$here/wine.sh" "$rig" sh -ec '
    WINEDLLOVERRIDES="mscoree=;mshtml=" wineboot --init
    wine winecfg -v win10
    wine reg add "HKCU\\Software\\Wine\\Drivers" /v Graphics /d null /f
    wineserver --wait'
  rm -rf "$folder"
  cp -al "$rig/env/powershell" "$folder"
  ln "$folder/pwsh.exe" "$folder/powershell.exe"
}

# Git's own MinGW port, from Debian's source package. Unlike Git for Windows it comes with no sh.exe.
build_git() (
  install_packages make xz-utils gcc-mingw-w64-x86-64-win32 libz-mingw-w64-dev
  mkdir -p "$rig/src/lists/partial" "$rig/src/cache" "$rig/src/git"
  cd "$rig/src"
  sed 's/^Types: deb$/Types: deb-src/' /etc/apt/sources.list.d/debian.sources >source.sources
  private=(-qq -o Dir::Etc::sourcelist=/dev/null -o "Dir::Etc::sourceparts=$PWD"
    -o "Dir::State::lists=$PWD/lists" -o "Dir::Cache=$PWD/cache")
  apt-get "${private[@]}" update
  apt-get "${private[@]}" source --download-only git
  tar -xf git_*.orig.tar.xz -C git --strip-components=1
  cd git
  sed -i -E 's/(NTSecAPI|Psapi|tlHelp32)\.h/\L&/' \
    wrapper.c compat/win32/trace2_win32_process_info.c
  make -s -j2 git.exe uname_S=MINGW uname_R=3.0 uname_M=x86_64 MSYSTEM=MINGW64 CFLAGS='-O0 -w' LDFLAGS=-static \
    CC=x86_64-w64-mingw32-gcc AR=x86_64-w64-mingw32-ar RC='x86_64-w64-mingw32-windres -O coff' \
    NO_OPENSSL=1 NO_CURL=1 NO_EXPAT=1 NO_GETTEXT=1 NO_ICONV=1 NO_TCLTK=1 NO_PERL=1 \
    USE_LIBPCRE= NEEDS_LIBICONV= HAVE_LIBCHARSET_H= USE_GETTEXT_SCHEME=
  install -D git.exe "$rig/git/mingw64/bin/git.exe"
)

install_packages wine wine64 iproute2
[ -f "$rig/env/node.exe" ] || install_node_and_powershell
[ -f "$rig/python/python.exe" ] || install_python
[ -f "$rig/prefix/drive_c/windows/system32/WindowsPowerShell/v1.0/pwsh.exe" ] || make_prefix
[ -f "$rig/git/mingw64/bin/git.exe" ] || build_git
