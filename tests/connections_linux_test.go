package tests

import (
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestUnfinishedCommandsShareABoundedBudget(t *testing.T) {
	t.Parallel()
	const clients = 150
	s := startServer(t, maxMemoryFlag)
	unfinished := "*2\r\n$4\r\nECHO\r\n$1000000\r\n" + strings.Repeat("x", 900_000)
	for range clients {
		_, _ = io.WriteString(dial(t, s.Addr), unfinished) // The server hangs up on most of them.
	}
	awaitBelow(t, clients/2, func() int64 { return infoNumber(t, s, "connected_clients") })
	assert.Less(t, resident(t, s, residentPeak), int64(nearMaxMemory))
	eventually(t, func() error { return replies(connect(t, s), "RL.CHECK k log 5 1h", "1 5 4 0 #") })
}
