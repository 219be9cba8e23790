package cluster

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
)

// repeatAfter is how long a message of Raft's is not said again. It reports a dead peer
// many times a second.
const repeatAfter = 30 * time.Second

// raftLog passes Raft's warnings and errors to slog, and the rest at debug level.
type raftLog struct {
	mu   sync.Mutex
	said map[string]time.Time
}

func newRaftLogger() hclog.Logger {
	logger := hclog.NewInterceptLogger(&hclog.LoggerOptions{Output: io.Discard, Level: hclog.Off})
	logger.RegisterSink(&raftLog{said: map[string]time.Time{}})
	return logger
}

// Accept implements hclog.SinkAdapter.
func (l *raftLog) Accept(_ string, from hclog.Level, message string, args ...any) {
	level := slog.LevelDebug
	if from >= hclog.Warn && l.due(message) {
		level = slog.LevelWarn
	}
	if ctx := context.Background(); slog.Default().Enabled(ctx, level) {
		attributes := []slog.Attr{slog.String("component", "raft")}
		for ; len(args) >= 2; args = args[2:] {
			value := fmt.Sprint(args[1])
			if format, ok := args[1].(hclog.Format); ok {
				value = fmt.Sprintf(fmt.Sprint(format[0]), format[1:]...)
			}
			attributes = append(attributes, slog.String(fmt.Sprint(args[0]), value))
		}
		slog.LogAttrs(ctx, level, message, attributes...)
	}
}

func (l *raftLog) due(message string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if time.Since(l.said[message]) < repeatAfter {
		return false
	}
	l.said[message] = time.Now()
	return true
}
