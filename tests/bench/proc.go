//go:build linux

package main

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// cores are the CPUs that this process was allowed at its start. The last one is the load's.
type cores []int

func allowedCores() (all cores, err error) {
	var set unix.CPUSet
	if err := unix.SchedGetaffinity(0, &set); err != nil {
		return nil, err
	}
	for core := 0; len(all) < set.Count(); core++ {
		if set.IsSet(core) {
			all = append(all, core)
		}
	}
	return all, nil
}

// pinLoad confines this process to one core, and returns all that it had.
func pinLoad() (cores, error) {
	all, err := allowedCores()
	if err != nil {
		return nil, err
	}
	if len(all) < 2 {
		return nil, errors.New("the benchmark needs two cores")
	}
	var set unix.CPUSet
	set.Set(all[len(all)-1])
	runtime.GOMAXPROCS(1)
	// The second pass catches a thread that was started during the first.
	for range 2 {
		threads, err := procfs.AllThreads(os.Getpid())
		if err != nil {
			return nil, err
		}
		for _, thread := range threads {
			if err := unix.SchedSetaffinity(thread.PID, &set); err != nil {
				return nil, err
			}
		}
	}
	return all, nil
}

// taskset is the prefix that runs a program on n cores. They include the load's only if
// the machine has too few.
func (c cores) taskset(n int) []string {
	return []string{"taskset", "-c", commaList(c[:min(n, len(c))])}
}

func commaList(numbers []int) string {
	words := make([]string, len(numbers))
	for i, n := range numbers {
		words[i] = strconv.Itoa(n)
	}
	return strings.Join(words, ",")
}

// usage is what processes have consumed so far, with the children that they have waited for.
type usage struct {
	cpu               time.Duration
	written, resident float64
}

func usageOf(pids ...int) (total usage, err error) {
	// The kernel gives children's times only in these units.
	const tick = 10 * time.Millisecond
	for _, pid := range pids {
		// This is clock_getcpuclockid: the nanoseconds that all threads have run, past ones too.
		var clock unix.Timespec
		if err := unix.ClockGettime(int32(^pid<<3|2), &clock); err != nil {
			return total, fmt.Errorf("process %d is gone: %w", pid, err)
		}
		process, err := procfs.NewProc(pid)
		if err != nil {
			return total, err
		}
		stat, statErr := process.Stat()
		status, statusErr := process.NewStatus()
		io, ioErr := process.IO()
		if err := errors.Join(statErr, statusErr, ioErr); err != nil {
			return total, err
		}
		total.cpu += time.Duration(clock.Nano()) + time.Duration(stat.CUTime+stat.CSTime)*tick
		total.written += float64(io.WriteBytes)
		total.resident += float64(status.VmRSS)
	}
	return total, nil
}

// hardware describes this machine.
func hardware(c cores) (string, error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return "", err
	}
	processors, cpuErr := proc.CPUInfo()
	memory, memoryErr := proc.Meminfo()
	var system unix.Utsname
	if err := errors.Join(cpuErr, memoryErr, unix.Uname(&system)); err != nil {
		return "", err
	}
	return fmt.Sprintf("%d cores of %s (%s), %.0f GiB, Linux %s", len(c), processors[0].ModelName, runtime.GOARCH,
		float64(*memory.MemTotalBytes)/(1<<30), unix.ByteSliceToString(system.Release[:])), nil
}
