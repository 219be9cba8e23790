package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/limitkv/limitkv/cluster"
	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/node"
	"github.com/limitkv/limitkv/internal/slots"
	"github.com/limitkv/limitkv/persistence"
	"github.com/limitkv/limitkv/service/shard"
)

type restoreCommand struct {
	From    string    `arg:"" help:"A backup file, - for standard input, or a stopped node's data directory of either mode."`
	DataDir string    `default:"limitkv-data" placeholder:"DIR" help:"The directory to make (default: ${default}). It can then start as a single node, or found a cluster."`
	Shard   shardPart `default:"1/1" placeholder:"I/N" env:"-" help:"Keep only the keys of the I-th of N shards (default: all)."`
}

// shardPart is the slots of one of several shards.
type shardPart slots.Range

func (p *shardPart) UnmarshalText(text []byte) error {
	var index, count int
	if _, err := fmt.Sscanf(string(text)+"\n", "%d/%d\n", &index, &count); err != nil || index < 1 || index > count || count > shard.MaxShards {
		return fmt.Errorf("%q must be such as 2/4: the second of four shards, and at most %d", text, shard.MaxShards)
	}
	*p = shardPart(slots.Part(index-1, count))
	return nil
}

// Run makes a data directory.
func (c *restoreCommand) Run() error {
	e, err := load(c.From, slots.Range(c.Shard))
	if err != nil {
		return fmt.Errorf("cannot restore from %s: %w", c.From, err)
	}
	e.Policies().StopMirroring()
	if err := makeDirectory(c.DataDir, e); err != nil {
		return err
	}
	fmt.Printf("restored %d records to %s\n", e.Records(), c.DataDir)
	return nil
}

// initCommand is the deliberate step that lets a node found a cluster alone. A node that
// did so whenever it was empty would found a second cluster after losing its disk.
type initCommand struct {
	DataDir string `default:"limitkv-data" placeholder:"DIR" help:"The directory to make (default: ${default})."`
}

// Run makes a data directory as if from an empty backup.
func (c *initCommand) Run() error {
	if err := makeDirectory(c.DataDir, engine.New()); err != nil {
		return err
	}
	fmt.Printf("initialised %s\n", c.DataDir)
	return nil
}

func makeDirectory(path string, e *engine.Engine) error {
	dir, err := persistence.OpenDirectory(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Restore(e), dir.Close())
}

func load(path string, keep slots.Range) (e *engine.Engine, err error) {
	if path == "-" {
		e, err = loadBackup(os.Stdin, keep)
		if err == nil {
			// The snapshots of shards without slots may follow. Their writer would get SIGPIPE if they were left unread.
			_, err = io.Copy(io.Discard, os.Stdin)
		}
		return e, err
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	if info, err := file.Stat(); err != nil || !info.IsDir() {
		return loadBackup(file, keep)
	}
	e, err = loadDirectory(path)
	switch {
	case err != nil || keep == slots.All: // One shard's directory stays that shard's.
	case e.Ownership() != nil:
		err = errors.New("it is one shard's directory: --shard needs a backup of all shards")
	default:
		restrict(e, keep)
	}
	return e, err
}

// restrict keeps an engine's keys in some slots. Only the latest format can say which those are.
func restrict(e *engine.Engine, keep slots.Range) {
	if keep != slots.All {
		e.Upgrade(format.Latest)
	}
	e.Restrict(keep)
}

// loadBackup reads the snapshots of one or more shards. The first has the policies.
func loadBackup(file io.Reader, keep slots.Range) (e *engine.Engine, err error) {
	in := bufio.NewReaderSize(file, persistence.SnapshotBufferBytes)
	for covered := 0; covered < slots.Count; {
		snapshot, err := persistence.ReadSnapshot(in)
		if err != nil {
			return nil, err
		}
		part := snapshot.Engine
		part.Advance(snapshot.Latest)
		covered += slots.Total(part.Ownership().Ranges())
		if e == nil {
			e = part
			restrict(e, keep)
		} else if err := e.Merge(part, keep); err != nil {
			return nil, err
		}
	}
	return e, nil
}

func loadDirectory(path string) (_ *engine.Engine, err error) {
	dir, err := persistence.OpenDirectory(path)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, dir.Close()) }()
	switch dir.Meta.Mode {
	case "":
		return nil, errors.New("it is not a limitkv data directory")
	case node.Cluster:
		return cluster.Recover(dir)
	default:
		return persistence.Recover(dir.FS())
	}
}
