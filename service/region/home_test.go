package region_test

import (
	"slices"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/service"
)

func encode(ops ...limiter.Op) []byte { return new(limiter.Encoder).Append(nil, ops) }

// onCalendar returns a check whose calendar has windows of a millisecond around 1970.
func onCalendar(name string) limiter.Op {
	return with(check(limiter.Fixed, 5, 0), func(op *limiter.Op) {
		op.Rule.Calendar = limiter.NewCalendar(name, [4]limiter.Micros{0, 1000, 2000, 3000})
	})
}

type badRequest struct {
	ops []byte
	err error
}

func badRequests() map[string]badRequest {
	op := check(limiter.Fixed, 5, limiter.Hour)
	after := func(change func(*limiter.Op)) []byte { return encode(op, with(op, change)) }
	return map[string]badRequest{
		"nothing":     {nil, service.ErrRegionOps},
		"cut short":   {encode(op, op)[:len(encode(op, op))-1], service.ErrRegionOps},
		"too many":    {encode(slices.Repeat([]limiter.Op{op}, service.MaxRegionOps+1)...), service.ErrRegionOps},
		"no window":   {after(func(op *limiter.Op) { op.Rule.Window = 0 }), service.ErrRegionOps},
		"regional":    {encode(op, regional(op)), service.ErrRegionScope},
		"flush":       {after(func(op *limiter.Op) { op.Kind = limiter.Flush }), service.ErrRegionScope},
		"reset":       {after(func(op *limiter.Op) { op.Kind = limiter.Reset }), service.ErrRegionScope},
		"configure":   {after(func(op *limiter.Op) { op.Kind, op.Change = limiter.Configure, []byte{1} }), service.ErrRegionScope},
		"wall offset": {after(func(op *limiter.Op) { op.Kind = limiter.SetWallOffset }), service.ErrRegionScope},
		"pressure":    {after(func(op *limiter.Op) { op.Pressure = limiter.NoGrowth }), service.ErrRegionScope},
	}
}

func TestHomeRefusesWhatIsNotARegionsToAsk(t *testing.T) {
	home := newHome(t)
	for name, request := range badRequests() {
		_, err := home.ExecuteForRegion(nil, request.ops)
		require.ErrorIs(t, err, request.err, name)
	}
	assert.Zero(t, home.Status().Records)
}

func TestHomeGoesByItsOwnCalendar(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, far, _ := pair(t)
		assert.InDelta(t, int64(31*limiter.Day-limiter.Hour), int64(far.one(onCalendar("month Europe/Paris")).Reset), float64(limiter.Second))
		assert.InDelta(t, int64(14*limiter.Day), int64(far.one(onCalendar("year UTC from 01-15")).Reset), float64(limiter.Second))
	})
}

func TestAZoneThatHomeLacksFailsOnlyItsOwnCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		home, far, _ := pair(t)
		op, unknown := check(limiter.Fixed, 5, limiter.Hour), onCalendar("month Mars/Olympus")
		var statuses []limiter.Status
		for _, result := range far.do(append(group(op, unknown), unknown, onCalendar("day UTC"), op)...) {
			statuses = append(statuses, result.Status)
		}
		assert.Equal(t, append(slices.Repeat([]limiter.Status{limiter.CalendarOutOfBounds}, 4), limiter.OK), statuses)
		assert.Equal(t, 1, home.used(op))
		assert.Zero(t, metric(t, far, "limitkv_home_unreachable"))
	})
}

// Whatever a region sends, home keeps its regional limits and its settings, and answers each op.
func FuzzExecuteForRegion(f *testing.F) {
	op := check(limiter.Token, 5, limiter.Hour)
	f.Add(encode(append(group(withID(op, "a"), withID(onCalendar("week Asia/Tokyo"), "a")), with(withID(op, "a"), func(op *limiter.Op) { op.Kind = limiter.Settle }))...))
	for _, request := range badRequests() {
		f.Add(request.ops)
	}
	home, witness := newHome(f), regional(check(limiter.Log, 5, limiter.Day))
	home.one(witness)
	f.Fuzz(func(t *testing.T, ops []byte) {
		reply, err := home.ExecuteForRegion(nil, ops)
		require.Equal(t, err == nil, len(reply) > 0)
		require.Equal(t, 1, home.used(witness))
		require.Zero(t, home.node.Local().Policies().Revision())
	})
}
