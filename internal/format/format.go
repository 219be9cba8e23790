// Package format numbers the formats of everything that limitkv stores or replicates. A
// version fixes both the bytes and the rules by which logged ops are executed.
package format

import "fmt"

// Version is a format's number. Each release reads all earlier ones.
type Version uint32

// The versions.
const (
	V1 Version = iota + 1
	V2
	V3

	// Latest is the highest version that this release supports.
	Latest = V3
)

// Check refuses a version that this release cannot read.
func (v Version) Check() error {
	if v < V1 || v > Latest {
		return UnknownError(v)
	}
	return nil
}

// UnknownError is a version that this release cannot read.
type UnknownError Version

func (e UnknownError) Error() string {
	if e == 0 {
		return "no format version"
	}
	return fmt.Sprintf("format version %d is newer than this limitkv reads (%d): upgrade limitkv", Version(e), Latest)
}
