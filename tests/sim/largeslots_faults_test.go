//go:build faults

package sim

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/internal/fault"
)

func TestCatchesMigrationThatOmitsWritesToLargeSlot(t *testing.T) {
	defer fault.Inject(engine.MoveDropsLateKeys)()
	require.ErrorIs(t, simulateLargeSlots(t, *firstSeed, selectFaults("kill follower", "kill leader", "partition follower")), errLargeSlotDiffers)
}
