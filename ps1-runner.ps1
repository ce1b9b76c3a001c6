# Holds a kill-on-close Job Object around one gated launcher, so that nothing the launcher starts can outlive the run.
# No task, command or output passes through PowerShell. ASCII and C# 5 only, for Windows PowerShell 5.1.
#
#   powershell.exe -NoProfile -NonInteractive -ExecutionPolicy Bypass -File ps1-runner.ps1 LAUNCHER_PID
#
# Lines on stdout:
#   ready        The launcher is in the job, and may start the worker.
#   empty N      Stdin closed and the job is now empty. N strays were ended: the launcher and console hosts are not counted.
#   error TEXT   Anything else. The exit status is 125, and the job dies with this process.
param([string]$LauncherPid)
$ErrorActionPreference = 'Stop'

$source = @'
using System;
using System.Diagnostics;
using System.IO;
using System.Runtime.InteropServices;
using System.Text;
using System.Threading;

public static class BridgeJob
{
    public static void Hold(int launcherId)
    {
        IntPtr job = Create();
        // The handle stays open, so Windows cannot give the launcher's id to a stray.
        IntPtr launcher = OpenProcess(Terminate | SetQuota | QueryLimited, false, launcherId);
        Check(launcher != IntPtr.Zero, "OpenProcess");
        // The server starts the launcher first, so a younger process has only inherited its id.
        if (StartTime(launcher) > StartTime(GetCurrentProcess())) throw new Exception("the launcher is gone");
        Check(AssignProcessToJobObject(job, launcher), "AssignProcessToJobObject");
        Say("ready");

        Console.OpenStandardInput().CopyTo(Stream.Null);
        int strays = CountStrays(job, launcherId);
        Empty(job);
        Say("empty " + strays);
    }

    // With neither breakaway flag, the jobs that members create for their own children nest inside this one.
    static IntPtr Create()
    {
        IntPtr job = CreateJobObjectW(IntPtr.Zero, IntPtr.Zero);
        Check(job != IntPtr.Zero, "CreateJobObject");
        ExtendedLimits limits = new ExtendedLimits();
        limits.Basic.Flags = KillOnJobClose;
        Check(SetInformationJobObject(job, ExtendedLimitClass, ref limits, Marshal.SizeOf(limits)), "SetInformationJobObject");
        return job;
    }

    static int CountStrays(IntPtr job, int launcherId)
    {
        // Two 32-bit counts, then an id a word. A list that does not fit is cut, and the rest all count as strays.
        byte[] list = new byte[8 + 4096 * IntPtr.Size];
        bool listed = QueryInformationJobObject(job, ProcessListClass, list, list.Length, IntPtr.Zero);
        Check(listed || Marshal.GetLastWin32Error() == MoreData, "QueryInformationJobObject");
        int strays = BitConverter.ToInt32(list, 0);
        for (int index = 0; index < BitConverter.ToInt32(list, 4); index++)
        {
            int id = BitConverter.ToInt32(list, 8 + index * IntPtr.Size);
            if (id == launcherId || !IsStray(id)) strays--;
        }
        return strays;
    }

    // False for a console host, which Windows adds unasked, and for a process that has exited since it was listed.
    static bool IsStray(int id)
    {
        IntPtr process = OpenProcess(QueryLimited | Synchronize, false, id);
        if (process == IntPtr.Zero) return Marshal.GetLastWin32Error() != InvalidParameter;
        StringBuilder path = new StringBuilder(32768);
        int length = path.Capacity;
        QueryFullProcessImageNameW(process, 0, path, ref length);
        bool exited = WaitForSingleObject(process, 0) == 0;
        CloseHandle(process);
        return !exited && !path.ToString().EndsWith("\\conhost.exe", StringComparison.OrdinalIgnoreCase);
    }

    // Termination is only a request: the proof is the job's own count.
    static void Empty(IntPtr job)
    {
        byte[] accounting = new byte[AccountingSize];
        for (Stopwatch clock = Stopwatch.StartNew(); clock.ElapsedMilliseconds < 10000; Thread.Sleep(10))
        {
            Check(TerminateJobObject(job, 1), "TerminateJobObject");
            Check(QueryInformationJobObject(job, AccountingClass, accounting, AccountingSize, IntPtr.Zero), "QueryInformationJobObject");
            if (BitConverter.ToInt32(accounting, ActiveProcessesOffset) == 0) return;
        }
        throw new Exception("processes remain in the job");
    }

    static long StartTime(IntPtr process)
    {
        long started, exited, kernel, user;
        Check(GetProcessTimes(process, out started, out exited, out kernel, out user), "GetProcessTimes");
        return started;
    }

    static void Check(bool succeeded, string call)
    {
        if (!succeeded) throw new Exception(call + " failed with Windows error " + Marshal.GetLastWin32Error());
    }

    static void Say(string line)
    {
        Console.Out.Write(line + "\n");
        Console.Out.Flush();
    }

    // From winnt.h and winerror.h.
    const uint Terminate = 0x1, SetQuota = 0x100, QueryLimited = 0x1000, Synchronize = 0x100000, KillOnJobClose = 0x2000;
    const int AccountingClass = 1, ProcessListClass = 3, ExtendedLimitClass = 9;
    const int AccountingSize = 48, ActiveProcessesOffset = 40;
    const int InvalidParameter = 87, MoreData = 234;

    [StructLayout(LayoutKind.Sequential)]
    public struct BasicLimits
    {
        public long ProcessTime, JobTime;
        public uint Flags;
        public UIntPtr MinimumWorkingSet, MaximumWorkingSet;
        public uint ActiveProcesses;
        public UIntPtr Affinity;
        public uint PriorityClass, SchedulingClass;
    }

    [StructLayout(LayoutKind.Sequential)]
    public struct ExtendedLimits
    {
        public BasicLimits Basic;
        public ulong Reads, Writes, Others, BytesRead, BytesWritten, OtherBytes;
        public UIntPtr ProcessMemory, JobMemory, PeakProcessMemory, PeakJobMemory;
    }

    [DllImport("kernel32.dll", SetLastError = true)]
    static extern IntPtr CreateJobObjectW(IntPtr attributes, IntPtr name);
    [DllImport("kernel32.dll", SetLastError = true)]
    static extern bool SetInformationJobObject(IntPtr job, int kind, ref ExtendedLimits limits, int size);
    [DllImport("kernel32.dll", SetLastError = true)]
    static extern bool QueryInformationJobObject(IntPtr job, int kind, [Out] byte[] answer, int size, IntPtr written);
    [DllImport("kernel32.dll", SetLastError = true)]
    static extern bool AssignProcessToJobObject(IntPtr job, IntPtr process);
    [DllImport("kernel32.dll", SetLastError = true)]
    static extern bool TerminateJobObject(IntPtr job, uint exitCode);
    [DllImport("kernel32.dll", SetLastError = true)]
    static extern IntPtr OpenProcess(uint access, bool inherit, int id);
    [DllImport("kernel32.dll", SetLastError = true)]
    static extern bool GetProcessTimes(IntPtr process, out long started, out long exited, out long kernel, out long user);
    [DllImport("kernel32.dll", CharSet = CharSet.Unicode)]
    static extern bool QueryFullProcessImageNameW(IntPtr process, uint flags, StringBuilder path, ref int length);
    [DllImport("kernel32.dll")]
    static extern uint WaitForSingleObject(IntPtr handle, uint milliseconds);
    [DllImport("kernel32.dll")]
    static extern IntPtr GetCurrentProcess();
    [DllImport("kernel32.dll")]
    static extern bool CloseHandle(IntPtr handle);
}
'@

try {
    $env:LIB = $null # A stale LIB makes the compiler of 5.1 warn, and Add-Type takes a warning for an error.
    Add-Type -TypeDefinition $source
    [BridgeJob]::Hold([int]$LauncherPid)
} catch {
    # Only operators here: Constrained Language Mode, one cause of failure, forbids most method calls.
    'error ' + ($_.Exception.Message -replace '\s+', ' ')
    exit 125
}
