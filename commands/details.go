package commands

import (
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/resp"
	"github.com/limitkv/limitkv/service"
)

// writeDetails writes the reply to DETAILS: a map of the overall verdict, and then one for each limit.
func writeDetails(out *resp.Writer, b *service.Batch, first, count int) {
	limits, banned := 0, false
	for i := first; i < first+count; i++ {
		banned = banned || b.Banned(i)
		for range b.Details(i) {
			limits++
		}
	}
	overall := limiter.Overall(b.Results[first : first+count])
	partial := b.Ops[first].Charging == limiter.Partial
	out.Array(1 + limits)
	out.Map(verdictFields + 1 + int(oneIf(partial)))
	writeVerdictFields(out, &overall)
	out.IntField("banned", oneIf(banned))
	if partial {
		out.IntField("granted", int64(b.Results[first].Granted))
	}
	for i := first; i < first+count; i++ {
		for d := range b.Details(i) {
			writeDetail(out, &d)
		}
	}
}

func writeDetail(out *resp.Writer, d *service.Detail) {
	out.Map(9 + verdictFields)
	out.Text("key")
	out.Bulk(d.Key)
	out.TextField("policy", d.Policy)
	out.TextField("label", d.Label)
	out.TextField("algorithm", d.Rule.Algorithm.String())
	out.TextField("window", d.WindowName())
	out.IntField("window_ms", millis(d.WindowLength()))
	out.IntField("quota", int64(d.Rule.Limit))
	out.IntField("shadow", oneIf(d.Shadow()))
	writeVerdictFields(out, &d.Result)
	out.IntField("next_ms", millis(d.Next()))
}

const verdictFields = 5

func writeVerdictFields(out *resp.Writer, r *limiter.Result) {
	out.IntField("allowed", oneIf(r.Allowed))
	out.IntField("limit", int64(r.Limit))
	out.IntField("remaining", int64(r.Remaining))
	out.IntField("wait_ms", millis(r.Wait))
	out.IntField("reset_ms", millis(r.Reset))
}
