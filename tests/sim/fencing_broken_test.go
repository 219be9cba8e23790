//go:build faults

package sim

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/internal/fault"
)

func TestCatchesAStaleMainWithoutFencing(t *testing.T) {
	defer fault.Inject(fault.NoFencing)()
	require.ErrorIs(t, rollBackMain.simulate(t, *firstSeed), errAdmittedTwice)
}
