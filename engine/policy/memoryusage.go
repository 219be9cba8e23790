package policy

// MemoryUsage is the heap memory of each part of a Catalog.
type MemoryUsage struct{ AssignmentBytes, BanBytes, PolicyBytes int64 }

// GetMemoryUsage divides SizeBytes between assignments and bans, and estimates the policies. It takes no lock.
func (c *Catalog) GetMemoryUsage() MemoryUsage {
	// bytesPerPolicy estimates a policy of several limits, with its index entries and its counters.
	const bytesPerPolicy = 1 << 10
	banBytes := c.bans.sizeBytes.Load() + c.bans.subnets.sizeBytes.Load()
	return MemoryUsage{
		AssignmentBytes: c.SizeBytes() - banBytes,
		BanBytes:        banBytes,
		PolicyBytes:     int64(len(c.policies.Load().byID)) * bytesPerPolicy,
	}
}
