package raftstore

import (
	"os"

	"golang.org/x/sys/unix"
)

// syncData makes a file's content durable. It leaves out the time of the change, which would cost
// a second write to the file system's journal.
func syncData(file *os.File) error { return unix.Fdatasync(int(file.Fd())) }
