package client

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/redis/go-redis/v9"
)

// A denial is a Result, never an error. Test errors with errors.Is: one may match several
// of these, and it also matches its cause, such as context.DeadlineExceeded.
var (
	// ErrInvalid is a bad call, refused here or by the server. Nothing changed.
	ErrInvalid = errors.New("limitkv: invalid call")
	// ErrInvalidKey is a key that is empty or over 1,024 bytes. It is also ErrInvalid.
	ErrInvalidKey = fmt.Errorf("%w: a key is 1 to %d bytes", ErrInvalid, maxKeyBytes)
	// ErrCrossShard is a call on a Ring whose keys may be on different servers. It is also ErrInvalid.
	ErrCrossShard = fmt.Errorf("%w: on a Ring, the keys of one call must share a {hash tag}", ErrInvalid)
	// ErrUnknownID is a settlement of a charge that was never made, or is forgotten. It is also ErrInvalid.
	ErrUnknownID = fmt.Errorf("%w: unknown ID", ErrInvalid)
	// ErrNoPolicy is a key with no assignment and no default, or a policy that does not exist. It is also ErrInvalid.
	ErrNoPolicy = fmt.Errorf("%w: no policy", ErrInvalid)
	// ErrAuth is a missing or wrong password, or a command that needs the admin's.
	ErrAuth = errors.New("limitkv: not authorized")
	// ErrOutOfMemory is a charge that does not fit in the server's memory. Treat it as a
	// denial, or a flood of keys will switch limiting off.
	ErrOutOfMemory = errors.New("limitkv: the server is out of memory")

	// ErrUnavailable means that the server could not be reached in time, or could not
	// decide. It is the only error on which to fail open. A cancelled context is not one.
	ErrUnavailable = errors.New("limitkv: unavailable")
	// ErrNoLeader is a cluster without a quorum. It is also ErrUnavailable.
	ErrNoLeader = fmt.Errorf("%w: no leader", ErrUnavailable)
	// ErrDisk is a server whose disk refuses writes. It is also ErrUnavailable.
	ErrDisk = fmt.Errorf("%w: the disk refuses writes", ErrUnavailable)
	// ErrUncertain means that the call may or may not have taken effect. A charge that
	// fails without it was not made.
	ErrUncertain = errors.New("limitkv: the call may or may not have taken effect")

	// ErrNever is a Wait for a cost that is above the limiter's capacity.
	ErrNever = errors.New("limitkv: the cost is above the limit, and can never pass")
	// ErrOverloaded is a request that the middleware refused because its check could not
	// get a connection in time, though the server was answering others. It may have been charged.
	ErrOverloaded = errors.New("limitkv: too many checks are waiting for a connection")
)

// failure has the text of its cause, and matches that and its kinds.
type failure struct {
	text    string
	matches []error
}

func (f *failure) Error() string   { return f.text }
func (f *failure) Unwrap() []error { return f.matches }

// classify wraps an error from go-redis or a context. inDoubt says that a copy of the call may have run.
func classify(cause error, inDoubt bool) error {
	kind := kindOf(cause)
	f := &failure{"limitkv: " + cause.Error(), []error{cause, kind}}
	switch {
	case errors.Is(kind, ErrUncertain):
		f.matches = append(f.matches, ErrUnavailable)
	case inDoubt:
		f.text, f.matches = fmt.Sprintf("%v (last: %v)", ErrUncertain, cause), append(f.matches, ErrUncertain)
	}
	return f
}

func isReply(err error) bool {
	_, ok := errors.AsType[redis.Error](err)
	return ok
}

// isConnectionFailure reports whether a kind of error means that the server was not reached, or did
// not answer, rather than that it answered that it could not decide.
func isConnectionFailure(kind error) bool {
	return errors.Is(kind, ErrUnavailable) && !errors.Is(kind, ErrNoLeader) && !errors.Is(kind, ErrDisk)
}

func kindOf(err error) error {
	reply, ok := errors.AsType[redis.Error](err)
	switch {
	case errors.Is(err, context.Canceled):
		return context.Canceled
	case !ok:
		return ErrUnavailable
	}
	switch code, text, _ := strings.Cut(reply.Error(), " "); {
	case code == "OOM":
		return ErrOutOfMemory
	case code == "NOLEADER":
		return ErrNoLeader
	case code == "IOERR":
		return ErrDisk
	case code == "UNCERTAIN":
		return ErrUncertain
	case code == "NOAUTH", code == "WRONGPASS", code == "NOPERM":
		return ErrAuth
	// An ERR may quote the caller's text, so only its first words can be trusted.
	case strings.HasPrefix(text, "max number of clients"):
		return ErrUnavailable
	case strings.HasPrefix(text, "unknown ID"):
		return ErrUnknownID
	case strings.HasPrefix(text, "this key has no policy"), strings.HasPrefix(text, "no policy is called"):
		return ErrNoPolicy
	}
	return ErrInvalid
}

func invalid(reason string) error { return fmt.Errorf("%w: %s", ErrInvalid, reason) }

var errReplyShape = errors.New("limitkv: the reply is not limitkv's")
