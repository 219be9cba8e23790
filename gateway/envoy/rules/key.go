package rules

import (
	"crypto/sha256"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/httplimit"
)

// A descriptor is counted under the key
//
//	envoy:DOMAIN:KEY=VALUE:KEY=VALUE
//
// The separators and the star are percent-encoded within each part, so different descriptors have
// different keys. A plain star appears only in a wildcard whose values share a counter.
// A part or a key that is too long is hashed; see httplimit.AppendHash.

// KeyPrefix starts the key of every descriptor.
const KeyPrefix = "envoy:"

// maxPartBytes is longer than the names and tokens that people would type in RL.INSPECT.
const maxPartBytes = 256

var (
	keyEscaper = httplimit.NewEscaper("=*")
	// labelEscaper leaves only printable ASCII, since a label must be valid UTF-8.
	labelEscaper = func() *httplimit.Escaper {
		e := *keyEscaper
		for c := range e {
			e[c] = e[c] || c < ' ' || c > '~'
		}
		return &e
	}()
)

// AppendKey appends the key that counts a descriptor. rule is what it matched, or d.Override.
func (d *Domain) AppendKey(to []byte, rule *Rule, entries []Entry) []byte {
	start := len(to)
	to = append(to, d.keyPrefix...)
	for i, e := range entries {
		to = append(appendPart(append(to, ':'), e.Key, keyEscaper), '=')
		if rule != d.Override && rule.path[i].shareThreshold {
			to = rule.path[i].appendValue(to, keyEscaper)
		} else {
			to = appendPart(to, e.Value, keyEscaper)
		}
	}
	return shorten(to, start)
}

// AppendDetailedLabel appends the rule's label with a descriptor's own values filled in: all of
// them under detailed_metric, and otherwise those of the items that have value_to_metric.
func (r *Rule) AppendDetailedLabel(to []byte, entries []Entry) []byte {
	start := len(to)
	for i, n := range r.path {
		if i > 0 {
			to = append(to, ':')
		}
		to = appendPart(to, []byte(n.key), labelEscaper)
		switch {
		case entries != nil && (r.detailedMetric || n.valueToMetric) && !n.shareThreshold:
			to = appendPart(append(to, '='), entries[i].Value, labelEscaper)
		case n.value != "":
			to = n.appendValue(append(to, '='), labelEscaper)
		}
	}
	return shorten(to, start)
}

// appendValue appends the value that the file gives an item, with a wildcard's stars left plain.
func (n *node) appendValue(to []byte, e *httplimit.Escaper) []byte {
	if n.pieces == nil {
		return appendPart(to, []byte(n.value), e)
	}
	for _, piece := range n.pieces {
		to = append(appendPart(to, piece, e), '*')
	}
	return to[:len(to)-1]
}

func appendPart(to, part []byte, e *httplimit.Escaper) []byte {
	if len(part) > maxPartBytes {
		return httplimit.AppendHash(to, sha256.Sum256(part))
	}
	return httplimit.AppendEscaped(to, part, e)
}

// shorten makes text[start:] fit in a key. It keeps the beginning, which a ban's prefix may name.
func shorten(text []byte, start int) []byte {
	if len(text)-start < limiter.MaxKeyBytes {
		return text
	}
	return httplimit.AppendHash(text[:start+limiter.MaxKeyBytes-httplimit.HashedBytes], sha256.Sum256(text[start:]))
}
