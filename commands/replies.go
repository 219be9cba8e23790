package commands

import (
	"errors"
	"strings"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/node"
	"github.com/limitkv/limitkv/resp"
	"github.com/limitkv/limitkv/service"
)

// replyShape is how the results of one command are written.
type replyShape uint8

const (
	fiveIntegers replyShape = iota
	// grant is the five integers with the amount granted as the first.
	grant
	verdictList
	details
	redisCell
	countAllowed
	// changeCount is how many things a change of policies, assignments or bans removed.
	changeCount
	plainOK
)

// write writes the reply to the command with so many ops from index first on, all of which were decided.
func (shape replyShape) write(out *resp.Writer, b *service.Batch, first, count int) {
	results := b.Results[first : first+count]
	switch r := &results[0]; shape {
	case fiveIntegers:
		writeVerdict(out, r)
	case grant:
		writeFive(out, int64(r.Granted), r, millis(r.Wait), millis(r.Reset))
	case verdictList:
		overall := limiter.Overall(results)
		out.Array(1 + len(results))
		writeVerdict(out, &overall)
		for i := range results {
			writeVerdict(out, &results[i])
		}
	case details:
		writeDetails(out, b, first, count)
	case redisCell:
		retry := r.Wait
		if r.Allowed {
			retry = limiter.Never
		}
		writeFive(out, oneIf(!r.Allowed), r, retry.Ceil(limiter.Second), r.Reset.Ceil(limiter.Second))
	case countAllowed:
		var allowed int64
		for i := range results {
			allowed += oneIf(results[i].Allowed)
		}
		out.Int(allowed)
	case changeCount:
		out.Int(int64(r.Limit))
	case plainOK:
		out.OK()
	}
}

func writeVerdict(out *resp.Writer, r *limiter.Result) {
	writeFive(out, oneIf(r.Allowed), r, millis(r.Wait), millis(r.Reset))
}

func writeFive(out *resp.Writer, first int64, r *limiter.Result, wait, reset int64) {
	out.Ints(&[5]int64{first, int64(r.Limit), int64(r.Remaining), wait, reset})
}

// errorReply returns an error's text after the word that tells clients what kind it is. This
// package's own errors already start with one.
func errorReply(err error) string {
	if errors.Is(err, node.ErrNoLeader) {
		return "NOLEADER " + err.Error()
	}
	status, _ := errors.AsType[service.StatusError](err)
	switch limiter.Status(status) {
	case limiter.OutOfMemory:
		return "OOM " + err.Error()
	case limiter.DiskRefused:
		return "IOERR " + err.Error()
	case limiter.NoLeader:
		return "NOLEADER " + err.Error()
	case limiter.Uncertain:
		return "UNCERTAIN " + err.Error()
	}
	switch kind, _, _ := strings.Cut(err.Error(), " "); kind {
	case "ERR", "IOERR", "NOAUTH", "WRONGPASS", "NOPERM", "NOPROTO", "EXECABORT":
		return err.Error()
	}
	return "ERR " + err.Error()
}
