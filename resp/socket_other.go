//go:build !linux

package resp

import "syscall"

// These do what socket_linux.go describes, by portable means.

func askForBacklog(syscall.RawConn) error { return nil }

func receive(fd uintptr, p []byte) (n int, drained bool, err error) {
	n, err = syscall.Read(int(fd), p)
	return max(n, 0), false, err
}

func transmit(fd uintptr, p []byte) int {
	n, _ := syscall.Write(int(fd), p)
	return max(n, 0)
}

// peerHasClosed cannot see past unread input here.
func peerHasClosed(uintptr) bool { return false }
