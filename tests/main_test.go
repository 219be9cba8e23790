// Package tests checks the built binary from outside, as its users meet it: real processes
// on loopback, reached through go-redis and raw sockets.
package tests

import (
	"flag"
	"testing"

	"github.com/limitkv/limitkv/tests/testbed"
)

// binary is the path of the server, which is built once.
var binary string

func TestMain(m *testing.M) {
	// These tests mostly wait, so more run at once than there are cores. -parallel still overrides it.
	if err := flag.Set("test.parallel", "8"); err != nil {
		panic(err)
	}
	testbed.Main(&binary, m.Run)
}
