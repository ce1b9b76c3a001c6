#!/usr/bin/env bash
# Runs the Windows tests under Wine: Windows Node, Git, PowerShell 7 and real Job Objects, but no Windows kernel.
# BRIDGE_WINE_RIG names the folder for the rig (see rig.sh). Arguments replace the files and go to `node --test`.
set -euo pipefail
cd "$(dirname "$0")/../.."
rig=$(realpath -m "${BRIDGE_WINE_RIG:-$HOME/.cache/cli-agent-bridge-wine}")
mkdir -p "$rig"
bash test/windows/rig.sh "$rig"

# Windows PowerShell 5.1 is not in the rig, and it reads a script in the system's code page.
if LC_ALL=C grep -n '[^ -~]' ps1-runner.ps1; then
  echo "ps1-runner.ps1 must be ASCII." >&2
  exit 1
fi

# node.exe cannot use a Linux pipe, so its output goes through a file.
[ $# -gt 0 ] || set -- 'test/windows/*.test.mjs'
: >"$rig/test.log"
bash test/windows/wine.sh "$rig" wine "$rig/env/node.exe" --test --test-reporter=spec --test-concurrency=1 \
  --test-timeout=1800000 "$@" </dev/null >>"$rig/test.log" 2>&1 &
tail -n +1 -f --pid=$! "$rig/test.log"
wait $!
