package shard

import (
	"fmt"
	"log/slog"

	"github.com/limitkv/limitkv/internal/format"
)

// Each shard raises its active format version independently. The leader of main records the lowest of them in the
// slot map. That value never decreases, because RL.SHARD ADD refuses a cluster whose version is lower.

// MinFormatVersion implements service.Shards.
func (r *Router) MinFormatVersion() format.Version {
	active := r.Local().Version()
	if l := r.current(); l != nil {
		return min(active, l.Map.getFormatVersion())
	}
	return active
}

// getFormatVersion returns the format version that every shard has activated. Format 2 introduced shards, and its
// slot maps have no FormatVersion.
func (m *slotMap) getFormatVersion() format.Version { return max(m.FormatVersion, format.V2) }

// checkFormatVersion refuses a cluster whose active format version is below required.
func checkFormatVersion(active, required format.Version) error {
	if required > format.V2 && active < required {
		return fmt.Errorf("the cluster uses format version %d, and the shards use %d: upgrade limitkv on all of its nodes", active, required)
	}
	return nil
}

// raiseFormatVersion records a higher format version in the slot map once every shard has activated it.
func (c *coordinator) raiseFormatVersion(m *slotMap) {
	if c.readCommonFormatVersion(m) <= m.getFormatVersion() {
		return
	}
	_ = c.change(func(next *slotMap) (bool, error) { // The next run retries after a failure.
		common := c.readCommonFormatVersion(next)
		if common <= next.getFormatVersion() {
			return false, nil
		}
		next.FormatVersion = common
		slog.Info("every shard has activated a new format version", "version", common)
		return true, nil
	})
}

// readCommonFormatVersion returns the lowest format version that the shards of m last reported.
func (c *coordinator) readCommonFormatVersion(m *slotMap) format.Version {
	common := c.router.Local().Version()
	for i := 1; i < len(m.Shards) && common > m.getFormatVersion(); i++ {
		common = min(common, c.router.remote(&m.Shards[i]).Status().Version)
	}
	return common
}
