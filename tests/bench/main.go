//go:build linux

// Bench measures limitkv beside Redis 8.8 on loopback, and prints a table. The method is in
// docs/performance.md, and the rows are in rows.go.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"regexp"
	"slices"
	"syscall"
	"time"

	"github.com/limitkv/limitkv/tests/testbed"
)

type options struct {
	rows, binary, baseline, perf, page string
	rounds                             int
	duration                           time.Duration
	scale                              float64
	list, noRedis                      bool
}

func main() {
	var o options
	flag.StringVar(&o.rows, "rows", "", "run only the rows whose name matches this `regexp`")
	flag.BoolVar(&o.list, "list", false, "name the rows, and run nothing")
	flag.IntVar(&o.rounds, "rounds", 5, "rounds for each side of a headline row; other rows get half as many, rounded up")
	flag.DurationVar(&o.duration, "duration", 750*time.Millisecond, "unit of a round's length; -list shows what each row makes of it")
	flag.Float64Var(&o.scale, "scale", 1, "multiply key counts by this, for a quick trial")
	flag.BoolVar(&o.noRedis, "no-redis", false, "skip the Redis side")
	flag.StringVar(&o.binary, "binary", "", "measure this limitkv `program` instead of building one")
	flag.StringVar(&o.baseline, "baseline", "", "also compare the headline rows with this other limitkv `program`")
	flag.StringVar(&o.perf, "perf", "", "profile limitkv's rounds of one row into this `file`, with perf record")
	flag.StringVar(&o.page, "write", "", "put the results in this `page` (docs/performance.md) and in the chart beside it")
	flag.Parse()
	log.SetFlags(log.Ltime)
	if err := run(o); err != nil {
		log.Fatal(err)
	}
}

func (o options) selected() ([]row, error) {
	pattern, err := regexp.Compile(o.rows)
	if err != nil {
		return nil, fmt.Errorf("-rows: %w", err)
	}
	selected := slices.DeleteFunc(rows(), func(r row) bool {
		return !pattern.MatchString(r.name) || r.theirs.product == baseline && o.baseline == ""
	})
	switch {
	case flag.NArg() > 0:
		err = fmt.Errorf("unexpected argument %q: select rows with -rows", flag.Arg(0))
	case len(selected) == 0:
		err = errors.New("-rows matches nothing: see -list")
	case o.rounds < 1 || o.duration <= 0 || o.scale <= 0:
		err = errors.New("-rounds, -duration and -scale must be positive")
	case o.perf != "" && len(selected) > 1:
		err = fmt.Errorf("-perf takes one row, and -rows matches %d", len(selected))
	case o.page != "" && (o.noRedis || o.scale != 1):
		err = errors.New("-write takes whole rows: drop -no-redis and -scale")
	}
	return selected, err
}

func run(o options) error {
	selected, err := o.selected()
	if err != nil {
		return err
	}
	if o.list {
		for _, r := range selected {
			turns, length := r.schedule(o)
			each := "untimed"
			if length > 0 {
				each = length.Round(time.Millisecond).String()
			}
			fmt.Printf("%-26s %3d × %-7s  %s\n", r.name, turns, each, r.work)
		}
		return nil
	}
	if o.page != "" {
		// Find out about a bad page now, and not after the run.
		if _, err := openPage(o.page); err != nil {
			return err
		}
	}
	home, err := os.MkdirTemp("", "limitkv-bench-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(home)
	go removeOnInterrupt(home)
	if o.binary == "" {
		if o.binary, err = testbed.Build(home); err != nil {
			return err
		}
	}
	l, err := newLab(o, home)
	if err != nil {
		return err
	}
	defer l.keepOnly()

	var results []result
	var failures []error
	began := time.Now()
	for i, r := range selected {
		measured, err := l.measure(r)
		log.Printf("%s ended: row %d of %d, after %s", r.name, i+1, len(selected), time.Since(began).Round(time.Second))
		if err != nil {
			log.Printf("%s FAILED: %v", r.name, err)
			failures = append(failures, fmt.Errorf("%s: %w", r.name, err))
			l.keepOnly()
		}
		results = append(results, measured...)
		if o.page != "" {
			// Each row is written as it ends, so an interrupted run keeps what it has measured.
			failures = append(failures, publish(o.page, selected[i:i+1], measured))
		}
	}
	fmt.Print(table(results))
	return errors.Join(failures...)
}

// removeOnInterrupt leaves the servers to the kernel, which kills them when their parent exits.
func removeOnInterrupt(home string) {
	interrupted := make(chan os.Signal, 1)
	signal.Notify(interrupted, os.Interrupt, syscall.SIGTERM)
	<-interrupted
	log.Fatal(errors.Join(errors.New("interrupted"), os.RemoveAll(home)))
}
