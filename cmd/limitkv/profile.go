//go:build profile

package main

import (
	"os"
	"runtime/pprof"
	"time"
)

// A binary built with this tag profiles itself, for default.pgo; docs/performance.md has the commands.
// The benchmark kills its servers, so each second goes to a file of its own in PROFILE_DIR.
func init() {
	go func() {
		for {
			file, err := os.CreateTemp(os.Getenv("PROFILE_DIR"), "*.pprof")
			if err == nil {
				err = pprof.StartCPUProfile(file)
			}
			if err != nil {
				panic(err)
			}
			time.Sleep(time.Second)
			pprof.StopCPUProfile()
			_ = file.Close() // A profile that is cut short is left out when they are merged.
		}
	}()
}
