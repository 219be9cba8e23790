package envoy

import (
	"slices"
	"testing"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/limitkv/limitkv/gateway/envoy/rules"
)

func addSeeds(f *testing.F) {
	full := requestFor("ten=a+0 one=b-7 trial=c+3 quota=d trialquota=e bucket=f model=a seen=g ten=a backend_name=a backend_name=a,tenant=t")
	full.HitsAddend = 4
	full.Descriptors[0].Limit = &common.RateLimitDescriptor_RateLimitOverride{RequestsPerUnit: 5, Unit: 2, UnitMultiplier: wrapperspb.UInt32(1)}
	message, err := proto.Marshal(full)
	require.NoError(f, err)
	f.Add(message)
	f.Add(append(slices.Clone(message), requestModeField<<3, byte(modeCheck)))
	f.Add(append(slices.Clone(message), requestModeField<<3, byte(modeConsume)))
	f.Add(message[:len(message)-5])
	f.Add(append(encode(f, "file=img/1 vip=a"), 0x78, 1))
}

func FuzzDecodingAgreesWithTheGeneratedCode(f *testing.F) {
	addSeeds(f)
	f.Fuzz(func(t *testing.T, message []byte) {
		var got request
		var want rls.RateLimitRequest
		err := got.decode(message)
		if proto.Unmarshal(message, &want) != nil || got.tooLarge {
			return
		}
		require.NoError(t, err)
		require.Equal(t, want.Domain, string(got.domain))
		require.Equal(t, want.HitsAddend, got.hits)
		require.Len(t, got.descriptors, len(want.Descriptors))
		for i, w := range want.Descriptors {
			d, limit := &got.descriptors[i], w.GetLimit()
			require.Equal(t, descriptor{
				firstEntry: d.firstEntry, endEntry: d.firstEntry + len(w.Entries),
				override: override{limit.GetRequestsPerUnit(), limit.GetUnitMultiplier().GetValue(), rules.Unit(limit.GetUnit())},
				hits:     w.HitsAddend.GetValue(), hasHits: w.HitsAddend != nil, negative: w.IsNegativeHits,
			}, *d)
			for j, entry := range got.entriesOf(d) {
				require.Equal(t, [2]string{w.Entries[j].Key, w.Entries[j].Value}, [2]string{string(entry.Key), string(entry.Value)})
			}
		}
	})
}

func FuzzEveryWellFormedRequestIsAnswered(f *testing.F) {
	addSeeds(f)
	r := newRig(f)
	f.Fuzz(func(t *testing.T, message []byte) {
		c := r.service.newCall()
		defer r.service.release(c)
		c.message = append(c.message[:0], message...)
		if c.request.decode(message) != nil || len(c.request.domain) == 0 || len(c.request.descriptors) == 0 || c.request.mode.validate() != nil {
			return
		}
		require.NoError(t, r.service.answer(c))
		require.Len(t, c.reply.Statuses, len(c.request.descriptors))
		_, err := proto.Marshal(&c.reply)
		require.NoError(t, err)
	})
}
