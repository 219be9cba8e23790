package fault

// Point names a moment at which a test can crash the server.
type Point string

// The crash points.
const (
	DuringSnapshot Point = "snapshot"
	DuringInstall  Point = "install"
)

// Bug names a deliberate defect that the checkers must be able to catch.
type Bug string

// The deliberate defects.
const (
	AckBeforeCommit Bug = "ack-before-commit"
	NoDeduplication Bug = "no-deduplication"
	// HeartbeatFastPath lets a heartbeat change Raft's term and state outside its main loop.
	HeartbeatFastPath Bug = "heartbeat-fast-path"
	// FixedElectionTimeout keeps the election timeout short however slow the disks are.
	FixedElectionTimeout Bug = "fixed-election-timeout"
	// LibraryTransfer transfers leadership with hashicorp/raft's own call, which can hang for good.
	LibraryTransfer Bug = "library-transfer"
	// NoFencing lets a shard serve although its data is stale or wiped.
	NoFencing Bug = "no-fencing"
)
