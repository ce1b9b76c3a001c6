#!/usr/bin/env bash
# usage: wine.sh RIG COMMAND...
# Runs COMMAND with the rig's Wine settings in a loopback-only network namespace, then ends that Wine session.
set -euo pipefail
rig=$1
shift
export WINEPREFIX=$rig/prefix WINEARCH=win64 WINEDEBUG=-all LANG=C.UTF-8
here=Z:${rig//\//\\}
export WINEPATH="$here\\env;$here\\git\\mingw64\\bin;$here\\python;$here\\python\\Library\\bin"
export WINEDLLOVERRIDES='mshtml=;winemenubuilder.exe=d;powershell.exe=n'
export POWERSHELL_TELEMETRY_OPTOUT=1 POWERSHELL_UPDATECHECK=Off
exec unshare --net sh -c 'trap "wineserver --kill; wineserver --wait" EXIT; ip link set lo up && "$@"' sh "$@"
