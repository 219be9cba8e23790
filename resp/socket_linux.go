package resp

import (
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// These system calls never wait, so they are made without telling Go's scheduler. It would
// take a thread that the kernel had merely paused for a blocked one, and hand its work to
// another. On a busy core the first thread, and its client, then wait for milliseconds.

// askForBacklog makes the kernel say with each read how much is left. One that refuses
// says nothing, which costs only speed.
func askForBacklog(raw syscall.RawConn) error {
	return raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_INQ, 1) })
}

// receive reads without waiting, and reports whether the kernel said that nothing is left.
func receive(fd uintptr, p []byte) (n int, drained bool, err error) {
	control := struct {
		_       unix.Cmsghdr
		backlog int32
	}{backlog: -1}
	into := unix.Iovec{Base: unsafe.SliceData(p)}
	into.SetLen(len(p))
	message := unix.Msghdr{Iov: &into, Iovlen: 1, Control: (*byte)(unsafe.Pointer(&control))}
	message.SetControllen(int(unsafe.Sizeof(control)))
	size, _, errno := syscall.RawSyscall(unix.SYS_RECVMSG, fd, uintptr(unsafe.Pointer(&message)), 0)
	if errno != 0 {
		return 0, false, errno
	}
	return int(size), control.backlog == 0, nil
}

// transmit writes as much as the socket takes at once, which is nothing if it has failed.
func transmit(fd uintptr, p []byte) int {
	size, _, errno := syscall.RawSyscall6(unix.SYS_SENDTO, fd, uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)), unix.MSG_NOSIGNAL, 0, 0)
	if errno != 0 {
		return 0
	}
	return int(size)
}

// peerHasClosed reports whether the stream ends behind the input that has not been read yet.
func peerHasClosed(fd uintptr) bool {
	events, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLRDHUP}}, 0)
	return err == nil && events > 0
}
