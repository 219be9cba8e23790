package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/google/renameio/v2"
	"github.com/redis/go-redis/v9"
)

type backupCommand struct {
	remote
	File string `arg:"" help:"Where to save the backup, or - for standard output. An existing file is replaced only by a complete one."`
}

// Run saves a backup.
func (c *backupCommand) Run() (err error) {
	if c.File == "-" {
		_, err := c.downloadBackup(os.Stdout)
		return err
	}
	file, err := renameio.NewPendingFile(c.File, renameio.WithTempDir(filepath.Dir(c.File)))
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Cleanup()) }()
	sizeBytes, err := c.downloadBackup(file)
	if err != nil {
		return err
	}
	if err := file.CloseAtomicallyReplace(); err != nil {
		return err
	}
	fmt.Printf("saved %d bytes to %s\n", sizeBytes, c.File)
	return nil
}

func (c *backupCommand) downloadBackup(output io.Writer) (sizeBytes int, err error) {
	password, admin, err := c.passwords()
	if err != nil {
		return 0, err
	}
	// The first chunk arrives only after the whole snapshot has been taken.
	client, err := c.connect(cmp.Or(admin, password), 10*time.Minute)
	if err != nil {
		return 0, err
	}
	// All chunks must use one connection: another would start a new backup.
	conn := client.Conn()
	defer func() { err = errors.Join(err, conn.Close(), client.Close()) }()
	for {
		chunk, err := conn.Do(context.Background(), "RL.BACKUP").Text()
		if errors.Is(err, redis.Nil) {
			return sizeBytes, nil
		}
		if err != nil {
			return 0, fmt.Errorf("no backup from %s: %w", c.Addr, err)
		}
		if _, err := io.WriteString(output, chunk); err != nil {
			return 0, err
		}
		sizeBytes += len(chunk)
	}
}
