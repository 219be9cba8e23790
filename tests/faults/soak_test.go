//go:build long

package faults

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/limitkv/limitkv/tests/testbed"
	"github.com/limitkv/limitkv/tests/workload"
)

const (
	churnEvery = 50 * time.Millisecond
	// churnKeys is how many new keys of each sort a pipeline has.
	churnKeys = 10
	// samplesPerQuarter catches the peaks of what rises and falls with sweeps and snapshots.
	samplesPerQuarter = 100
	// allowedGrowth is far less than that of a leak, which doubles from half time to the end.
	allowedGrowth = 1.15
)

// gauge is a metric that must level off, give or take some noise.
type gauge struct {
	metric, label string
	unit, noise   float64
}

var gauges = []gauge{
	{"process_resident_memory_bytes", "resident MiB", 1 << 20, 4},
	{"limitkv_memory_used_bytes", "live heap MiB", 1 << 20, 2},
	{"limitkv_disk_used_bytes", "disk MiB", 1 << 20, 2},
	{"go_goroutines", "goroutines", 1, 8},
	{"limitkv_keys", "records", 1, 1000},
}

// TestSoak feeds a cluster and a single node with keys that are never used again, and compares
// each gauge's peak in the last quarter of the run with that in the second.
func TestSoak(t *testing.T) {
	if *soakFor == 0 {
		t.Skip("give a duration, such as -soak 20m")
	}
	home := t.ArtifactDir()
	single := testbed.NewServer(releaseBinary, home)
	single.ID = "single"
	servers := append(testbed.NewCluster(releaseBinary, home), single)
	t.Cleanup(servers.Kill)
	var watches []*watch
	for _, s := range servers {
		watches = append(watches, &watch{id: s.ID, web: s.EnableHTTP(), peaks: map[gauge][4]float64{}})
	}
	require.NoError(t, servers.Start())

	var running errgroup.Group
	counts, end := workload.NewTally(nil), time.Now().Add(*soakFor)
	for i, s := range servers {
		running.Go(func() error { churn(s, end, counts); return nil })
		running.Go(watches[i].run)
	}
	require.NoError(t, running.Wait())

	good, failed := counts.Total(string(workload.Answered)), counts.Total(string(workload.Refused))+counts.Total(string(workload.Unknown))
	assert.Empty(t, counts.Under(string(workload.Surprising)))
	assert.Greater(t, good, 100*failed, "too many calls failed for the load to have been steady")
	t.Logf("%d calls were answered in %v, and %d failed; peaks by quarter:", good, *soakFor, failed)
	for _, w := range watches {
		for _, g := range gauges {
			peaks := w.peaks[g]
			t.Logf("%-7s %-14s %8.1f", w.id, g.label, peaks)
			assert.LessOrEqual(t, peaks[3], peaks[1]*allowedGrowth+g.noise, "%s of %s", g.label, w.id)
		}
		t.Logf("%-7s %-14s %8.1f", w.id, "% of a core", 100*w.cpuSeconds/soakFor.Seconds())
	}
}

// churn makes records of every sort, which all end within seconds. It reconnects now and then.
func churn(server *testbed.Server, end time.Time, counts *workload.Tally) {
	c := caller{server: server}
	defer c.hangUp()
	ticker := time.NewTicker(churnEvery)
	defer ticker.Stop()
	for n := 0; time.Now().Before(end); <-ticker.C {
		var commands []command
		for range churnKeys {
			n++
			key, algorithm := fmt.Sprint(server.ID, ":", n), workload.Algorithms[n%len(workload.Algorithms)]
			commands = append(commands,
				words("RL.CHECK plain:%s %s 1 2s", key, algorithm),
				words("RL.MCHECK multi:%s %s 9 2s AND shared log 1000000 2s ID %[1]s KEEP 2s", key, algorithm),
				words("RL.SETTLE multi:%s %s 9 2s ID %[1]s COST 9", key, algorithm),
				words("RL.CHECK multi:%s %s 9 2s BLOCK 3s", key, algorithm),
				words("RL.ACQUIRE pool:%s 5 2s holder", key),
				words("RL.ACQUIRE shared 1000000 2s %s", key),
			)
		}
		for _, r := range c.pipeline(commands) {
			counts.Reply(r.Reply)
		}
		if n%(20*churnKeys) == 0 {
			c.hangUp()
		}
	}
}

// watch follows one server's metrics.
type watch struct {
	id         string
	web        testbed.Web
	peaks      map[gauge][4]float64
	cpuSeconds float64
}

func (w *watch) run() error {
	ticker := time.NewTicker(*soakFor / (4 * samplesPerQuarter))
	defer ticker.Stop()
	for sample := range 4 * samplesPerQuarter {
		_, page, err := w.web.Get("/metrics")
		if err != nil {
			return err
		}
		for _, g := range gauges {
			value, err := testbed.Metric(page, g.metric)
			if err != nil {
				return err
			}
			peaks, quarter := w.peaks[g], sample/samplesPerQuarter
			peaks[quarter] = max(peaks[quarter], value/g.unit)
			w.peaks[g] = peaks
		}
		if w.cpuSeconds, err = testbed.Metric(page, "process_cpu_seconds_total"); err != nil {
			return err
		}
		<-ticker.C
	}
	return nil
}
