//go:build linux

package main

import (
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	yes = "*5\r\n:1\r\n:100\r\n:99\r\n:0\r\n:600\r\n"
	no  = "*5\r\n:0\r\n:100\r\n:0\r\n:-1\r\n:600\r\n"
)

func TestScanFindsTheVerdictOnlyInAWholeReply(t *testing.T) {
	for _, c := range []struct {
		reply   string
		verdict int
		first   byte
	}{
		{yes, 0, '1'},
		{no, 0, '0'},
		{":1\r\n", 0, '1'},
		{"*2\r\n:17\r\n:0\r\n", 1, '0'},
		{"*12\r\n" + no + strings.Repeat(yes, 11), 0, '0'},
		{"+OK\r\n", 0, '1'},
	} {
		size, first, err := scanReply([]byte(c.reply+yes), c.verdict)
		require.NoError(t, err)
		assert.Equal(t, len(c.reply), size)
		assert.Equal(t, c.first, first)
		for end := range len(c.reply) {
			size, _, err := scanReply([]byte(c.reply[:end]), c.verdict)
			require.NoError(t, err)
			assert.Zero(t, size)
		}
	}
}

func TestScanRefusesWhatIsNoVerdict(t *testing.T) {
	for reply, message := range map[string]string{
		"-OOM full\r\n":             "OOM full",
		"*2\r\n:1\r\n-ERR late\r\n": "ERR late",
		"*0\r\n":                    "no verdict",
		":7\r\n":                    "no verdict",
	} {
		_, _, err := scanReply([]byte(reply), 0)
		assert.ErrorContains(t, err, message)
	}
}

func TestInboxCountsRepliesHoweverTheyAreSplit(t *testing.T) {
	calls := []call{allowed("A"), allowed("B").denied(), allowed("C").inverted()}
	replies := []byte(strings.Repeat(yes+no+no, 4))
	for size := 1; size <= len(replies); size++ {
		var counted tally
		in, s := newInbox(), newTraffic(calls, 1, uniform, &atomic.Uint64{}).stream()
		for piece := range slices.Chunk(replies, size) {
			require.NoError(t, in.take(copy(in.room(), piece), s, &counted))
		}
		require.Equal(t, tally{calls: 12, allowed: 8, expected: 8}, counted)
		require.NoError(t, counted.verify())
	}
}

func TestAnUnexpectedVerdictFailsTheRow(t *testing.T) {
	var counted tally
	require.Error(t, counted.verify(), "nothing was answered")
	in, s := newInbox(), newTraffic([]call{allowed("A")}, 1, uniform, &atomic.Uint64{}).stream()
	require.NoError(t, in.take(copy(in.room(), yes+no), s, &counted))
	assert.ErrorContains(t, counted.verify(), "1 of 2 calls")
}
