package engine_test

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
)

const (
	benchBatch = 64
	// benchTick is how far the clock moves per batch, as at four million ops a second.
	benchTick micros = 16
)

// workload is a unit of ops that a benchmark repeats, each time on the next key and with a new ID.
type workload struct {
	name string
	// prepare, if set, is what each key gets beforehand in place of the unit.
	prepare []op
	unit    []op
	// allowed is the verdict that the unit's last op should get. The benchmark reports
	// how many got another, which would mean that it measures some other path.
	allowed bool
	journal bool
	// ownKeys gives each op of the unit a key of its own.
	ownKeys bool
}

// roomyRule allows all that a benchmark asks of each of so many keys, and keeps them live.
func roomyRule(algorithm limiter.Algorithm, keys int) rule {
	switch {
	case keys > 1:
		return newRule(algorithm, 1000, limiter.Day)
	case algorithm == limiter.Log:
		return newRule(algorithm, 1_000_000, 100*limiter.Millisecond)
	default:
		return newRule(algorithm, 1_000_000_000, limiter.Hour)
	}
}

func workloads(keys int) (all []workload) {
	const keep = 100 * limiter.Millisecond
	for _, algorithm := range algorithms {
		name := algorithm.String()
		roomy, scarce := roomyRule(algorithm, keys), newRule(algorithm, 1, limiter.Day)
		charge := check("", roomy, 1)
		all = append(all,
			workload{name: "check/" + name, unit: []op{charge}, allowed: true},
			workload{name: "denied/" + name, unit: []op{check("", scarce, 1)}},
			workload{name: "peek/" + name, prepare: []op{charge}, unit: []op{peek("", roomy)}, allowed: true},
			workload{name: "settle/" + name, unit: []op{withID(check("", roomy, 2), "", keep), settle("", roomy, "", 1)}, allowed: true},
		)
	}
	token, fixed := check("", roomyRule(limiter.Token, keys), 1), check("", roomyRule(limiter.Fixed, keys), 1)
	monthly := fixed
	monthly.Rule.Window, monthly.Rule.Calendar = 0, &limiter.Calendar{
		Name:   "month UTC",
		Bounds: [4]micros{epoch - 31*limiter.Day, epoch, epoch + 31*limiter.Day, epoch + 59*limiter.Day},
	}
	lockout := check("", newRule(limiter.Token, 1, limiter.Day), 1)
	lockout.Block = limiter.Day
	return append(all,
		workload{name: "journal/token", unit: []op{token}, allowed: true, journal: true},
		workload{name: "calendar/fixed", unit: []op{monthly}, allowed: true},
		workload{name: "locked/token", prepare: []op{lockout, lockout}, unit: []op{lockout}},
		workload{name: "id/token", unit: []op{withID(token, "", keep)}, allowed: true},
		workload{name: "two-limiters/token+fixed", unit: []op{token, fixed}, allowed: true},
		workload{name: "mcheck/token+fixed", unit: group(token, fixed), allowed: true, ownKeys: true},
		workload{name: "acquire/leases", unit: []op{acquire("", 1_000_000, "", keep)}, allowed: true},
		workload{name: "release/leases", unit: []op{acquire("", 10, "", keep), release("", "")}, allowed: true},
		workload{name: "reset/token", unit: []op{token, reset("")}, allowed: true},
	)
}

// driver fills batches with one unit, in buffers that it reuses as a connection does.
type driver struct {
	batch engine.Batch
	unit  int
	ids   uint64
}

func newDriver(unit []op) *driver {
	d := &driver{unit: len(unit)}
	for i := range benchBatch {
		o := unit[i%len(unit)]
		o.Key = []byte(userKey(0))
		if o.ID != nil {
			o.ID = make([]byte, 16)
		}
		d.batch.Ops = append(d.batch.Ops, o)
	}
	return d
}

// fill gives each unit a new ID and the next key. A key's number takes the place of its last four digits.
func (d *driver) fill(ownKeys bool, next func() uint32) {
	for i := 0; i < benchBatch; i += d.unit {
		key := next()
		d.ids++
		for j := range d.unit {
			o := &d.batch.Ops[i+j]
			if ownKeys && j > 0 {
				key = next()
			}
			binary.LittleEndian.PutUint32(o.Key[len(o.Key)-4:], key)
			if o.ID != nil {
				binary.LittleEndian.PutUint64(o.ID, d.ids)
			}
		}
	}
}

func (w *workload) populate(keys int) *engine.Engine {
	e, unit := engine.New(), w.prepare
	if unit == nil {
		unit = w.unit
	}
	d := newDriver(unit)
	d.ids = 1 << 63
	for n := 0; n < keys; {
		d.fill(false, func() uint32 { n++; return uint32(n % keys) })
		e.Execute(&d.batch, engine.Mode{At: epoch})
	}
	return e
}

func (w *workload) measure(b *testing.B, keys int) {
	e, d, rng := w.populate(keys), newDriver(w.unit), rand.NewPCG(1, 2)
	next := func() uint32 { return uint32(rng.Uint64() >> 32 * uint64(keys) >> 32) }
	mode := engine.Mode{At: epoch, Journal: w.journal}
	var astray int
	b.ReportAllocs()
	for b.Loop() {
		d.fill(w.ownKeys, next)
		mode.At += benchTick
		e.Execute(&d.batch, mode)
		if last := d.batch.Results[benchBatch-1]; last.Status != limiter.OK || last.Allowed != w.allowed {
			astray++
		}
	}
	b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*benchBatch), "ns/decision")
	b.ReportMetric(100*float64(astray)/float64(b.N), "%astray")
}

func benchmarkKeys(b *testing.B, keys int) {
	for _, w := range workloads(keys) {
		b.Run(w.name, func(b *testing.B) { w.measure(b, keys) })
	}
}

// In all benchmarks, ns/op and allocs/op are per batch of 64.

func BenchmarkHotKey(b *testing.B) { benchmarkKeys(b, 1) }

func BenchmarkMillionKeys(b *testing.B) { benchmarkKeys(b, 1_000_000) }

// BenchmarkParallel shows what cores contend on. Run it with -cpu 1,2,4,8, and with -cpuprofile,
// -mutexprofile or -blockprofile. Lost races and shared cache lines show as CPU time.
func BenchmarkParallel(b *testing.B) {
	for _, keys := range []int{1, 100_000} {
		for _, w := range workloads(keys) {
			if !slices.Contains([]string{"check/token", "denied/token", "journal/token", "id/token", "mcheck/token+fixed"}, w.name) {
				continue
			}
			b.Run(fmt.Sprint(w.name, "/keys=", keys), func(b *testing.B) { w.measureInParallel(b, keys) })
		}
	}
}

func (w *workload) measureInParallel(b *testing.B, keys int) {
	e := w.populate(keys)
	b.ResetTimer()
	b.RunParallel(func(pb *testing.PB) {
		d := newDriver(w.unit)
		d.ids = rand.Uint64()
		for pb.Next() {
			d.fill(w.ownKeys, func() uint32 { return rand.Uint32N(uint32(keys)) })
			e.Execute(&d.batch, engine.Mode{At: e.Now() + benchTick, Journal: w.journal})
		}
	})
	b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*benchBatch), "ns/decision")
}

// BenchmarkPool acquires and releases a lease beside others that stay.
func BenchmarkPool(b *testing.B) {
	for _, held := range []int{0, 100_000} {
		b.Run(fmt.Sprint("held=", held), func(b *testing.B) {
			e, d := engine.New(), newDriver([]op{acquire("", 1e6, "", limiter.Minute), release("", "")})
			for id := range held {
				executeAt(e, epoch+micros(id), acquire(userKey(0), 1e6, fmt.Sprint(id), limiter.Hour))
			}
			b.ReportAllocs()
			for b.Loop() {
				e.Execute(&d.batch, atEpoch)
			}
		})
	}
}
