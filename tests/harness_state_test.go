package tests

import (
	"strings"
	"testing"

	"github.com/limitkv/limitkv/tests/testbed"
)

// planting makes every kind of state, on keys that start with @. Nothing in it lapses within a
// day, unless the month or an aligned 366-day window ends in it.
const planting = `
> RL.CHECK @fixed fixed 10 366d COST 3
1 10 7 0 #
> RL.CHECK @sliding sliding 10 366d COST 4
1 10 6 0 #
> RL.CHECK @log log 10 30d COST 2
1 10 8 0 #
> RL.CHECK @log log 10 30d COST 3
1 10 5 0 #
> RL.CHECK @log token 10 300d
1 10 9 0 #
> RL.CHECK @token token 10 300d BURST 20 COST 6
1 20 14 0 #
> RL.CHECK @leaky leaky 10 300d COST 7
1 10 3 0 #
> RL.CHECK @wide fixed 1000000000000000 366d COST 999999999999999
1 1000000000000000 1 0 #
> RL.CHECK @calendar fixed 10 month TZ Europe/Berlin COST 8
1 10 2 0 #
> RL.CHECK @changed log 10 30d COST 5
1 10 5 0 #
> RL.CHECK @changed log 4 30d
0 4 0 # #
> CL.THROTTLE @cell 9 1 2592000 4
0 10 6 -1 #
> RL.MCHECK @user log 10 30d COST 2 AND @org token 10 300d COST 3 ID both KEEP 1d
[1 10 7 0 #] [1 10 8 0 #] [1 10 7 0 #]
> RL.CHECK @id token 10 300d COST 2 ID first KEEP 1d
1 10 8 0 5184000000
> RL.CHECK @id token 10 300d
1 10 7 0 #
> RL.CHECK @refund log 100 30d COST 50 ID call KEEP 1d
1 100 50 0 #
> RL.SETTLE @refund log 100 30d ID call COST 20
1
> RL.CHECK @debt token 10 300d COST 5 ID call KEEP 1d
1 10 5 0 #
> RL.SETTLE @debt token 10 300d ID call COST 15
1
> RL.ACQUIRE @pool 5 30d held COST 2
1 5 3 0 #
> RL.ACQUIRE @pool 5 30d ended
1 5 2 0 #
> RL.RELEASE @pool ended
1
> RL.CHECK @lock log 2 30d
1 2 1 0 #
> RL.CHECK @lock log 2 30d COST 2 BLOCK 60d
0 2 0 5184000000 #
> RL.CHECK @reset log 1 30d ID old KEEP 1d
1 1 0 0 #
> RL.RESET @reset
1
`

// inspection finds all that planting made. It can be repeated.
const inspection = `
> RL.PEEK @fixed fixed 10 366d
1 10 7 0 #
> RL.PEEK @sliding sliding 10 366d
1 10 6 0 #
> RL.PEEK @log log 10 30d
1 10 5 0 #
> RL.PEEK @log token 10 300d
1 10 9 0 #
> RL.PEEK @token token 10 300d BURST 20
1 20 14 0 #
> RL.PEEK @leaky leaky 10 300d
1 10 3 # #
> RL.PEEK @wide fixed 1000000000000000 366d
1 1000000000000000 1 0 #
> RL.PEEK @calendar fixed 10 month TZ Europe/Berlin
1 10 2 0 #
> RL.INSPECT @changed
[type limiter algorithm log window ... limit 4 used 5 remaining 0 reset_ms #]
> CL.THROTTLE @cell 9 1 2592000 0
0 10 6 -1 #
> RL.MCHECK @user log 10 30d COST 2 AND @org token 10 300d COST 3 ID both KEEP 1d
[1 10 7 0 #] [1 10 8 0 #] [1 10 7 0 #]
> RL.PEEK @user log 10 30d
1 10 8 0 #
> RL.PEEK @org token 10 300d
1 10 7 0 #
> RL.CHECK @id token 10 300d COST 2 ID first KEEP 1d
1 10 8 0 5184000000
> RL.CHECK @id token 10 300d COST 3 ID first KEEP 1d
(error) ERR ... different COST
> RL.PEEK @id token 10 300d
1 10 7 0 #
> RL.SETTLE @refund log 100 30d ID call COST 0
0
> RL.PEEK @refund log 100 30d
1 100 80 0 #
> RL.INSPECT @debt
[type limiter algorithm token ... limit 10 used 15 remaining 0 reset_ms #]
> RL.INSPECT @pool
[type pool limit 5 used 2 remaining 3 reset_ms #] [type lease id held cost 2 ttl_ms #]
> RL.PEEK @lock log 2 30d
0 2 0 # #
> EXISTS @reset
0
> RL.SETTLE @reset log 1 30d ID old COST 0
(error) ERR unknown ID...
`

func prefixed(transcript, prefix string) string {
	return strings.ReplaceAll(transcript, "@", prefix+":")
}

// plant makes every kind of state under a prefix.
func plant(t *testing.T, s *testbed.Server, prefix string) {
	t.Helper()
	play(t, connect(t, s), prefixed(planting, prefix))
}

// verify finds all that was planted under the prefixes.
func verify(t *testing.T, s *testbed.Server, prefixes ...string) {
	t.Helper()
	for _, prefix := range prefixes {
		play(t, connect(t, s), prefixed(inspection, prefix))
	}
}
