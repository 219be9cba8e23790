//go:build linux

package main

import (
	"debug/buildinfo"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9/logging"

	"github.com/limitkv/limitkv/tests/testbed"
)

// lab starts and warms up servers, and keeps them for as long as the rows can use them.
type lab struct {
	options
	home     string
	cores    cores
	identity identity
	// conditions names the hardware, the versions and the rounds.
	conditions string
	subjects   map[string]*subject
	ids        atomic.Uint64
	// offered is the open loop's calls per second, once it is known.
	offered float64
}

// subject is servers with their data.
type subject struct {
	servers
	home string
	// empty is their usage before the warm-up.
	empty usage
}

func newLab(o options, home string) (l *lab, err error) {
	logging.Disable() // go-redis would report each dial to a server that is still starting.
	l = &lab{options: o, home: home, subjects: map[string]*subject{}}
	if l.identity, err = newIdentity(home); err != nil {
		return nil, err
	}
	if l.cores, err = pinLoad(); err != nil {
		return nil, err
	}
	machine, err := hardware(l.cores)
	if err != nil {
		return nil, err
	}
	build, err := buildinfo.ReadFile(o.binary)
	if err != nil {
		return nil, err
	}
	l.conditions = fmt.Sprintf("%s; limitkv %s, %s", machine, build.Main.Version, build.GoVersion)
	if o.baseline != "" {
		other, err := buildinfo.ReadFile(o.baseline)
		if err != nil {
			return nil, fmt.Errorf("-baseline: %w", err)
		}
		l.conditions += "; baseline " + other.Main.Version
	}
	if !o.noRedis {
		printed, err := exec.Command("redis-server", "--version").Output()
		version := regexp.MustCompile(`v=(\S+)`).FindSubmatch(printed)
		if version == nil {
			return nil, errors.Join(errors.New("put redis-server 8.8 or later on PATH, or pass -no-redis"), err)
		}
		l.conditions += fmt.Sprintf("; Redis %s", version[1])
	}
	l.conditions += fmt.Sprintf("; `-rounds %d -duration %s`", o.rounds, o.duration)
	return l, nil
}

// subjectName is equal for trials that can share servers.
func (t trial) subjectName() string { return fmt.Sprint(t.setup, t.data, t.method == move) }

// scaled applies -scale, and leaves enough keys for the rule to allow every call.
func (l *lab) scaled(keys int) int { return max(min(keys, 100), int(float64(keys)*l.scale)) }

// keepOnly stops the servers that none of the trials uses.
func (l *lab) keepOnly(trials ...trial) {
	for name, s := range l.subjects {
		if !slices.ContainsFunc(trials, func(t trial) bool { return t.subjectName() == name }) {
			s.kill()
			if err := os.RemoveAll(s.home); err != nil {
				log.Print(err)
			}
			delete(l.subjects, name)
		}
	}
}

// subject returns warm servers for a trial.
func (l *lab) subject(t trial) (s *subject, err error) {
	if s = l.subjects[t.subjectName()]; s != nil {
		return s, nil
	}
	s = &subject{}
	if s.home, err = os.MkdirTemp(l.home, ""); err != nil {
		return nil, err
	}
	start := l.startLimitkv
	switch {
	case t.product == redisServer:
		start = l.startRedis
	case t.product == emptyServer:
		start = l.startEmpty
	case t.gateway != noGateway:
		start = l.startGateways
	case t.shards > 0:
		start = l.startShards
	}
	s.servers, err = start(t.setup, s.home)
	l.subjects[t.subjectName()] = s
	if err != nil {
		return nil, err
	}
	if err := l.warmUp(s, t); err != nil {
		return nil, fmt.Errorf("warm-up: %w", err)
	}
	_, err = s.settle()
	return s, err
}

func (l *lab) warmUp(s *subject, t trial) (err error) {
	if t.separate {
		for _, cluster := range s.servers.(shardedServers).shards {
			err = errors.Join(err, l.fill(&subject{servers: cluster}, t.fill, t.keys/t.shards, t.passes))
		}
		return err
	}
	// A move's last shard joins during the round.
	for i := 1; i < t.shards && t.method != move; i++ {
		if err := s.servers.(shardedServers).add(i); err != nil {
			return err
		}
	}
	if err := errors.Join(l.fill(s, t.once, 1, 1), l.fill(s, t.given, t.keys, 1)); err != nil {
		return err
	}
	readUsage := s.settle
	if len(t.given) > 0 {
		readUsage = s.rest
	}
	if s.empty, err = readUsage(); err != nil {
		return err
	}
	return l.fill(s, t.fill, t.keys, t.passes)
}

func (l *lab) fill(s *subject, calls []call, keys, passes int) error {
	for _, c := range calls {
		if err := l.fillWith(s, c, l.scaled(keys), passes); err != nil {
			return err
		}
	}
	return nil
}

func (l *lab) fillWith(s *subject, c call, keys, passes int) error {
	to, err := s.endpoint(false)
	if err != nil {
		return err
	}
	callers, err := connect(rawRESP, to, newTraffic([]call{c}, keys, inOrder, &l.ids), 50)
	if err != nil {
		return err
	}
	defer callers.close()
	return callers.runCalls(keys*passes, 64)
}

// rest is settle after a pause, in which both servers finish resizing and give memory back.
func (s *subject) rest() (usage, error) {
	time.Sleep(2 * time.Second)
	return s.settle()
}

// settle waits for background work to end, and returns the usage with it. So a round pays
// for the work it caused, and the other side's round is not disturbed by it.
func (s *subject) settle() (now usage, err error) {
	const glance = 40 * time.Millisecond
	// Heartbeats and timers take less than a tenth of a core in each process.
	idle := time.Duration(len(s.pids())) * glance / 10
	err = testbed.Await(func() error {
		before, err := usageOf(s.pids()...)
		if err != nil {
			return err
		}
		time.Sleep(glance)
		if err := s.childrenDone(); err != nil {
			return err
		}
		if now, err = usageOf(s.pids()...); err == nil && now.cpu-before.cpu > idle {
			err = errors.New("the server stays busy without load")
		}
		return err
	})
	return now, err
}
