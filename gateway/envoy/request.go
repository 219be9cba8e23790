package envoy

import (
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/limitkv/limitkv/gateway/envoy/rules"
)

// These are far more than any route's configuration makes, and bound the memory of a call.
const (
	maxDescriptors = 1024
	maxEntries     = 4096
)

// request is a RateLimitRequest. It is not decoded by the generated code, which refuses a value
// that is not UTF-8. Envoy copies values from headers and by default lets a request through
// after an error, so any caller could switch its limit off with one stray byte.
//
// The byte slices point into the message.
type request struct {
	domain      []byte
	hits        uint32
	mode        quotaMode
	descriptors []descriptor
	// entries has those of all the descriptors.
	entries []rules.Entry
	// tooLarge is set if descriptors or entries were left out.
	tooLarge bool
}

type descriptor struct {
	firstEntry, endEntry int
	override             override
	hits                 uint64
	hasHits, negative    bool
}

// override is the limit that a descriptor brings. Its unit is 0 if there is none.
type override struct {
	requests, multiplier uint32
	unit                 rules.Unit
}

// A tag is a field's number and its wire type. These are the types that the messages use.
const (
	number = uint64(protowire.VarintType)
	nested = uint64(protowire.BytesType)
)

// field is one field of a message. It has a value or content, according to its wire type.
type field struct {
	tag, value uint64
	content    []byte
}

// decoder keeps the first error in a message and the messages within it.
type decoder struct{ err error }

// next takes the first field off a message. It returns false at the end, and after an error.
func (d *decoder) next(message *[]byte, f *field) bool {
	if len(*message) == 0 || d.err != nil {
		return false
	}
	id, wireType, size := protowire.ConsumeTag(*message)
	if size >= 0 {
		*message, f.tag = (*message)[size:], protowire.EncodeTag(id, wireType)
		switch wireType {
		case protowire.VarintType:
			f.value, size = protowire.ConsumeVarint(*message)
		case protowire.BytesType:
			f.content, size = protowire.ConsumeBytes(*message)
		default:
			size = protowire.ConsumeFieldValue(id, wireType, *message)
		}
	}
	if size < 0 {
		d.err = protowire.ParseError(size)
		return false
	}
	*message = (*message)[size:]
	return true
}

// decode replaces the request, and keeps its room. Unknown fields are skipped.
func (r *request) decode(message []byte) error {
	*r = request{descriptors: r.descriptors[:0], entries: r.entries[:0]}
	var d decoder
	for f := (field{}); d.next(&message, &f); {
		switch f.tag {
		case 1<<3 | nested:
			r.domain = f.content
		case 2<<3 | nested:
			r.addDescriptor(&d, f.content)
		case 3<<3 | number:
			r.hits = uint32(f.value)
		case requestModeField<<3 | number:
			r.mode = quotaMode(f.value)
		}
	}
	return d.err
}

func (r *request) addDescriptor(d *decoder, message []byte) {
	if len(r.descriptors) == maxDescriptors {
		r.tooLarge = true
		return
	}
	added := descriptor{firstEntry: len(r.entries)}
	for f := (field{}); d.next(&message, &f); {
		switch f.tag {
		case 1<<3 | nested:
			r.addEntry(d, f.content)
		case 2<<3 | nested:
			added.override.decode(d, f.content)
		case 3<<3 | nested:
			added.hits, added.hasHits = d.wrappedNumber(f.content, added.hits), true
		case 4<<3 | number:
			added.negative = f.value != 0
		}
	}
	added.endEntry = len(r.entries)
	r.descriptors = append(r.descriptors, added)
}

func (r *request) addEntry(d *decoder, message []byte) {
	if len(r.entries) == maxEntries {
		r.tooLarge = true
		return
	}
	var added rules.Entry
	for f := (field{}); d.next(&message, &f); {
		switch f.tag {
		case 1<<3 | nested:
			added.Key = f.content
		case 2<<3 | nested:
			added.Value = f.content
		}
	}
	r.entries = append(r.entries, added)
}

func (o *override) decode(d *decoder, message []byte) {
	for f := (field{}); d.next(&message, &f); {
		switch f.tag {
		case 1<<3 | number:
			o.requests = uint32(f.value)
		case 2<<3 | number:
			o.unit = rules.Unit(f.value)
		case 3<<3 | nested:
			o.multiplier = uint32(d.wrappedNumber(f.content, uint64(o.multiplier)))
		}
	}
}

// wrappedNumber reads a UInt32Value or UInt64Value. One that is empty leaves the earlier value.
func (d *decoder) wrappedNumber(message []byte, value uint64) uint64 {
	for f := (field{}); d.next(&message, &f); {
		if f.tag == 1<<3|number {
			value = f.value
		}
	}
	return value
}

func (r *request) entriesOf(d *descriptor) []rules.Entry { return r.entries[d.firstEntry:d.endEntry] }

// hitsOf returns a descriptor's own hits, or else the request's, where 0 means 1.
func (r *request) hitsOf(d *descriptor) uint64 {
	if d.hasHits {
		return d.hits
	}
	return max(1, uint64(r.hits))
}
