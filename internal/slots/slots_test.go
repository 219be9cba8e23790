package slots

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// The figures are those of CLUSTER KEYSLOT in Redis.
func TestSlotsAreThoseOfRedisCluster(t *testing.T) {
	for key, slot := range map[string]Slot{"123456789": 0x31c3, "foo": 12182, "bar": 5061, "x{foo}y": 12182, "{bar}{foo}": 5061} {
		require.Equal(t, slot, Of([]byte(key)), key)
	}
	require.NotEqual(t, Of([]byte("bar")), Of([]byte("{}{bar}")), "an empty tag is none")
	require.Equal(t, Of([]byte("{bar")), Of([]byte("foo{{bar}}zap")))
}
