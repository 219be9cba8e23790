package testbed

import "syscall"

// dieWithParent makes sure that a test which crashes or times out leaves no server behind.
func dieWithParent() *syscall.SysProcAttr { return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} }
