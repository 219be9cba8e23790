// Package testbed builds the limitkv binary and runs real processes of it on loopback, for
// tests and for the benchmark.
package testbed

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9/logging"
)

// Patience is how long to wait for what should take a moment. It bounds a hang on a busy
// machine, and measures nothing.
const Patience = time.Minute

// Build compiles the server into dir with the given build tags, and returns its path.
func Build(dir string, tags ...string) (string, error) {
	binary := filepath.Join(dir, strings.Join(append([]string{"limitkv"}, tags...), "-"))
	build := exec.Command("go", "build", "-tags", strings.Join(tags, ","), "-o", binary, "github.com/limitkv/limitkv/cmd/limitkv")
	if output, err := build.CombinedOutput(); err != nil {
		return "", fmt.Errorf("%w: %s", err, output)
	}
	return binary, nil
}

// Main is the body of a TestMain. It builds the server into binary, in a temporary directory
// that the tests may use too, and calls run, which must call m.Run or panic: the exit status
// is m.Run's. Meanwhile go-redis logs nothing, and no server sees the caller's own settings.
//
// Under -short it builds nothing and runs nothing.
func Main(binary *string, run func() int) {
	flag.Parse()
	if testing.Short() {
		fmt.Println("skipped: these tests run real processes, which -short leaves out")
		return
	}
	dir, err := os.MkdirTemp("", "limitkv-test")
	if err == nil {
		defer os.RemoveAll(dir)
		*binary, err = Build(dir)
	}
	if err != nil {
		panic(err)
	}
	logging.Disable()
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "LIMITKV_") {
			_ = os.Unsetenv(name) // It cannot fail for a name that is set.
		}
	}
	run()
}

// handedOut has the addresses that FreeAddr has returned, so that it never repeats one.
var handedOut sync.Map

// FreeAddr returns an unused loopback address. Its port is below those that the kernel gives
// to outgoing connections, so it stays free while its server is down.
func FreeAddr() string {
	for {
		addr := fmt.Sprintf("127.0.0.1:%d", 10000+rand.IntN(22000))
		if _, taken := handedOut.LoadOrStore(addr, true); taken {
			continue
		}
		if canListen(addr) {
			return addr
		}
	}
}

func canListen(addr string) bool {
	// A process forked meanwhile would hold the port until it execs.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	listener, err := net.Listen("tcp", addr)
	return err == nil && listener.Close() == nil
}

// Await polls until condition returns nil, and returns its last error if it never does.
func Await(condition func() error) error {
	for deadline := time.Now().Add(Patience); ; time.Sleep(20 * time.Millisecond) {
		if err := condition(); err == nil || time.Now().After(deadline) {
			return err
		}
	}
}
