package limiter_test

import (
	"os"
	"strings"
	"testing"
	"time"
	_ "time/tzdata"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
)

func TestOverallOfADenialDescribesTheLongestWait(t *testing.T) {
	minute := limiter.Result{Limit: 5, Wait: limiter.Minute, Reset: limiter.Minute}
	day := limiter.Result{Limit: 10, Remaining: 2, Wait: limiter.Day, Reset: limiter.Day}
	never := limiter.Result{Limit: 3, Remaining: 3, Wait: limiter.Never}
	tight := limiter.Result{Allowed: true, Limit: 2, Remaining: 1, Reset: limiter.Hour}
	queued := limiter.Result{Allowed: true, Limit: 9, Remaining: 8, Wait: limiter.Second, Reset: limiter.Second}
	require.Equal(t, day, limiter.Overall([]limiter.Result{minute, day, tight}))
	require.Equal(t, never, limiter.Overall([]limiter.Result{day, never, minute}))
	require.Equal(t, limiter.Result{Allowed: true, Limit: 2, Remaining: 1, Wait: limiter.Second, Reset: limiter.Hour}, limiter.Overall([]limiter.Result{queued, tight}))

	ops := []limiter.Op{{AnyOf: true}, {AnyOf: true}, {}}
	require.Equal(t, minute, limiter.Verdict(ops, []limiter.Result{never, minute, tight}))
	require.Equal(t, tight, limiter.Verdict(ops, []limiter.Result{day, tight, tight}))
	require.Equal(t, day, limiter.Verdict(ops, []limiter.Result{tight, tight, day}))
}

func TestValidationNamesTheCause(t *testing.T) {
	valid := limiter.Op{Key: []byte("k"), Rule: token(10, limiter.Second, 10), Cost: 1}
	for want, spoil := range map[error]func(*limiter.Op){
		nil:                   func(*limiter.Op) {},
		limiter.ErrKind:       func(o *limiter.Op) { o.Kind = 99 },
		limiter.ErrAlgorithm:  func(o *limiter.Op) { o.Kind = limiter.Release },
		limiter.ErrKeySize:    func(o *limiter.Op) { o.Key = nil },
		limiter.ErrIDSize:     func(o *limiter.Op) { o.Kind = limiter.Settle },
		limiter.ErrLimit:      func(o *limiter.Op) { o.Rule.Limit = limiter.MaxCount + 1 },
		limiter.ErrCost:       func(o *limiter.Op) { o.Cost = limiter.MaxCount + 1 },
		limiter.ErrWindow:     func(o *limiter.Op) { o.Rule.Window = limiter.MaxWindow + 1 },
		limiter.ErrCalendar:   func(o *limiter.Op) { o.Rule.Calendar = &limiter.Calendar{Name: "day UTC"} },
		limiter.ErrBurst:      func(o *limiter.Op) { o.Rule.Capacity = 0 },
		limiter.ErrNotBucket:  func(o *limiter.Op) { o.Rule.Algorithm, o.Rule.Capacity = limiter.Log, 5 },
		limiter.ErrFillTime:   func(o *limiter.Op) { o.Rule.Capacity = limiter.MaxCount },
		limiter.ErrKeep:       func(o *limiter.Op) { o.Keep = limiter.MaxKeep + 1 },
		limiter.ErrLeaseTime:  func(o *limiter.Op) { o.Kind = limiter.Acquire },
		limiter.ErrBlock:      func(o *limiter.Op) { o.Block = -1 },
		limiter.ErrPressure:   func(o *limiter.Op) { o.Pressure = 9 },
		limiter.ErrWallOffset: func(o *limiter.Op) { o.Kind, o.Offset = limiter.SetWallOffset, 1 },
		limiter.ErrVariant:    func(o *limiter.Op) { o.Rule.Variant = 0x80 },
		limiter.ErrPhase:      func(o *limiter.Op) { o.Rule.Phase = 1 },
		limiter.ErrOption:     func(o *limiter.Op) { o.Refund = true },
		limiter.ErrChangeSize: func(o *limiter.Op) { o.Kind = limiter.Configure },
	} {
		op := valid
		spoil(&op)
		require.Equal(t, want, op.Validate())
	}

	first, other := valid, valid
	first.More, other.Key = true, []byte("other")
	partial, identified := other, other
	partial.Charging, identified.ID = limiter.Partial, []byte("a")
	for want, ops := range map[error][]limiter.Op{
		nil:                    {first, other},
		limiter.ErrGroupSize:   make([]limiter.Op, limiter.MaxGroup+1),
		limiter.ErrGroupShape:  {first},
		limiter.ErrGroupAlone:  {first, partial},
		limiter.ErrGroupIDs:    {first, identified},
		limiter.ErrSameLimiter: {first, valid},
	} {
		require.Equal(t, want, limiter.ValidateGroup(ops))
	}
}

func TestAliasesKeepTheSameTimeAsTheirZones(t *testing.T) {
	canonical := func(name string) string { return limiter.NewCalendar(name, [4]limiter.Micros{}).NameAt(format.V2) }
	require.Equal(t, "month Asia/Kolkata from 15", canonical("month Asia/Calcutta from 15"))
	require.Equal(t, "day Europe/Oslo", canonical("day Europe/Oslo"))

	table, err := os.ReadFile("zonealiases.txt")
	require.NoError(t, err)
	for line := range strings.Lines(string(table)) {
		if names := strings.Fields(line); names[0] != "#" {
			require.Equal(t, "day "+names[1], canonical("day "+names[0]))
			require.Equal(t, "day "+names[1], canonical("day "+names[1]))
			for _, month := range []time.Month{time.January, time.July} {
				require.Equal(t, midnight(t, names[1], month), midnight(t, names[0], month), line)
			}
		}
	}
}

func midnight(t *testing.T, zone string, month time.Month) int64 {
	location, err := time.LoadLocation(zone)
	require.NoError(t, err)
	return time.Date(2025, month, 1, 0, 0, 0, 0, location).Unix()
}
