# Holds a kill-on-close Job Object around one gated launcher, so that nothing the launcher starts can outlive the run.
# No task, command or output passes through PowerShell. ASCII only, for Windows PowerShell 5.1.
#
#   powershell.exe -NoProfile -NonInteractive -ExecutionPolicy Bypass -File ps1-runner.ps1 LAUNCHER_PID
#
# Lines on stdout:
#   ready        The launcher is in the job, and may start the worker.
#   empty N      Stdin closed and the job is now empty. N strays were ended: the launcher and console hosts are not counted.
#   error TEXT   Anything else. The exit status is 125, and the job dies with this process.
param([int]$LauncherPid)
$ErrorActionPreference = 'Stop'

# From winnt.h.
$AccountingClass, $ProcessListClass, $ExtendedLimitClass = 1, 3, 9
$AccountingSize, $ActiveProcessesOffset, $LimitFlagsOffset = 48, 40, 16
$ExtendedLimitSize = if ([IntPtr]::Size -eq 8) { 144 } else { 112 }
$KillOnJobClose = 0x2000

# Declares the job functions in memory. Add-Type would run a compiler through TEMP, which fails if that is not ASCII.
function Import-JobFunctions {
    $name = [Reflection.AssemblyName]::new('BridgeJob')
    $assembly = [Reflection.Emit.AssemblyBuilder]::DefineDynamicAssembly($name, 'Run')
    $type = $assembly.DefineDynamicModule('BridgeJob').DefineType('BridgeJob', 'Public')
    function Import-Function([string]$function, [Type]$result, [Type[]]$parameters) {
        $method = $type.DefinePInvokeMethod(
            $function, 'kernel32.dll', 'Public, Static', 'Standard', $result, $parameters, 'Winapi', 'Unicode')
        $method.SetImplementationFlags('PreserveSig')
    }
    Import-Function CreateJobObjectW ([IntPtr]) ([IntPtr], [IntPtr])
    Import-Function SetInformationJobObject ([bool]) ([IntPtr], [int], [byte[]], [int])
    Import-Function QueryInformationJobObject ([bool]) ([IntPtr], [int], [byte[]], [int], [IntPtr])
    Import-Function AssignProcessToJobObject ([bool]) ([IntPtr], [IntPtr])
    Import-Function TerminateJobObject ([bool]) ([IntPtr], [int])
    $type.CreateType()
}

function Write-Line([string]$line) {
    [Console]::Out.Write("$line`n")
    [Console]::Out.Flush()
}

# With neither breakaway flag, the jobs that members create for their own children nest inside this one.
function New-Job {
    $job = $kernel::CreateJobObjectW([IntPtr]::Zero, [IntPtr]::Zero)
    if ($job -eq [IntPtr]::Zero) { throw 'CreateJobObject failed' }
    $limits = [byte[]]::new($ExtendedLimitSize)
    [BitConverter]::GetBytes($KillOnJobClose).CopyTo($limits, $LimitFlagsOffset)
    $set = $kernel::SetInformationJobObject($job, $ExtendedLimitClass, $limits, $limits.Length)
    if (-not $set) { throw 'SetInformationJobObject failed' }
    $job
}

function Add-Launcher([IntPtr]$job, [Diagnostics.Process]$launcher) {
    # The handle stays open, so Windows cannot give the launcher's id to a stray.
    $handle = $launcher.get_Handle()
    # The server starts the launcher first, so a younger process has only inherited its id.
    $began = [Diagnostics.Process]::GetCurrentProcess().get_StartTime().ToUniversalTime()
    if ($launcher.get_StartTime().ToUniversalTime() -gt $began) { throw 'the launcher is gone' }
    if (-not $kernel::AssignProcessToJobObject($job, $handle)) { throw 'AssignProcessToJobObject failed' }
}

# Leaves out console hosts, which Windows adds unasked, and whatever has exited since it was listed.
function Measure-Strays([IntPtr]$job) {
    # Two 32-bit counts, then an id a word. A list that does not fit is cut, and the rest all count as strays.
    $list = [byte[]]::new(8 + 4096 * [IntPtr]::Size)
    $null = $kernel::QueryInformationJobObject($job, $ProcessListClass, $list, $list.Length, [IntPtr]::Zero)
    $strays = [BitConverter]::ToInt32($list, 0)
    $names = @{}
    foreach ($process in [Diagnostics.Process]::GetProcesses()) { $names[$process.Id] = $process.ProcessName }
    for ($index = 0; $index -lt [BitConverter]::ToInt32($list, 4); $index++) {
        $id = [BitConverter]::ToInt32($list, 8 + $index * [IntPtr]::Size)
        if ($id -eq $LauncherPid -or $names[$id] -in $null, 'conhost') { $strays-- }
    }
    $strays
}

# Termination is only a request: the proof is the job's own count.
function Clear-Job([IntPtr]$job) {
    $accounting = [byte[]]::new($AccountingSize)
    $clock = [Diagnostics.Stopwatch]::StartNew()
    while ($clock.ElapsedMilliseconds -lt 10000) {
        if (-not $kernel::TerminateJobObject($job, 1)) { throw 'TerminateJobObject failed' }
        $known = $kernel::QueryInformationJobObject($job, $AccountingClass, $accounting, $AccountingSize, [IntPtr]::Zero)
        if ($known -and [BitConverter]::ToInt32($accounting, $ActiveProcessesOffset) -eq 0) { return }
        [Threading.Thread]::Sleep(10)
    }
    throw 'processes remain in the job'
}

try {
    $kernel = Import-JobFunctions
    $launcher = [Diagnostics.Process]::GetProcessById($LauncherPid)
    $job = New-Job
    Add-Launcher $job $launcher
    Write-Line 'ready'

    [Console]::OpenStandardInput().CopyTo([IO.Stream]::Null)
    $strays = Measure-Strays $job
    Clear-Job $job
    Write-Line "empty $strays"
} catch {
    # Only operators here: Constrained Language Mode, one cause of failure, forbids most method calls.
    'error ' + ($_.Exception.Message -replace '\s+', ' ')
    exit 125
}
