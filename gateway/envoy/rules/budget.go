package rules

import (
	"errors"
	"fmt"

	"github.com/dustin/go-humanize"
	"go.yaml.in/yaml/v3"
)

// Upper estimates of heap use in bytes, which TestBudget_CoversMeasuredHeap compares with measurements.
const (
	// yamlNodeBytes is a yaml.Node and its entry in its parent's Content.
	yamlNodeBytes = 200
	// textCopies counts the file's text, the scalars copied from it, and the scanner's buffers.
	textCopies = 4
	// descriptorBytes is a node and its entry in its parent's map.
	descriptorBytes = 320
	// ruleBytes is a Rule, its reply message, and its metric counters.
	ruleBytes = 560
	// metadataNodeBytes is one YAML node of metadata as a structpb.Value, with its share of a map.
	metadataNodeBytes = 250
	// referenceBytes is a string or slice header in a slice that grows by doubling.
	referenceBytes = 48
)

// ErrMemoryBudget is wrapped by the error of a Load that would use more than its maxBytes.
var ErrMemoryBudget = errors.New("not enough memory for the rules")

// budget bounds the memory of one Load. The YAML package builds a whole file's syntax tree at once, at
// tens of times the file's size, so that memory is estimated and reserved before parsing.
type budget struct{ usedBytes, maxBytes uint64 }

// reserve adds byteCount to the used bytes, or returns an error if that exceeds maxBytes.
func (b *budget) reserve(byteCount uint64) error {
	b.usedBytes += byteCount
	if b.usedBytes > b.maxBytes {
		return fmt.Errorf("%w: loading needs at least %s, and %s is available: raise --max-memory, or split the rules into smaller files",
			ErrMemoryBudget, humanize.IBytes(b.usedBytes), humanize.IBytes(b.maxBytes))
	}
	return nil
}

func (b *budget) release(byteCount uint64) { b.usedBytes -= byteCount }

// estimateParseBytes returns an upper bound on the memory of text and its syntax tree. Every node but
// the root is introduced by an indicator character, so counting those bounds the number of nodes.
func estimateParseBytes(text []byte) uint64 {
	var nodeCount uint64
	for _, c := range text {
		switch c {
		case ':', '?': // A key and a value.
			nodeCount += 2
		case '-', ',', '[', '{', '#': // An item, or the parser's record of a comment.
			nodeCount++
		}
	}
	return nodeCount*yamlNodeBytes + uint64(len(text))*textCopies
}

// reserveMetadata reserves the memory of the metadata at n, with its aliases expanded. depth is that of n.
func (b *budget) reserveMetadata(n *yaml.Node, depth int) error {
	if depth > maxDepth {
		return fmt.Errorf("metadata is nested more than %d deep", maxDepth)
	}
	if err := b.reserve(metadataNodeBytes); err != nil {
		return err
	}
	for _, child := range resolve(n).Content {
		if err := b.reserveMetadata(child, depth+1); err != nil {
			return err
		}
	}
	return nil
}
