package policy

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/limitkv/limitkv/engine/calendar"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/wire"
)

// Verb is what a Change does. The values are part of the stored formats.
type Verb uint8

// The verbs. Each of the first three pairs is one that adds, and then the one that removes.
const (
	Set Verb = iota + 1
	Delete
	Assign
	Unassign
	Ban
	Unban
	// setRevision starts a snapshot, and is refused anywhere else.
	setRevision
	// mirror wraps a change that another catalog has made; see Mirror.
	mirror
)

func (v Verb) String() string {
	return [...]string{"", "set policy", "delete policy", "assign", "unassign", "ban", "unban", "set revision", "mirror"}[v]
}

// Change is one command that changes a Catalog. Each verb uses only some of the fields.
type Change struct {
	Verb Verb
	// Policy is for Set, and its name alone for Delete and Assign.
	Policy Policy
	// Key is a whole key, or with Prefix the start of keys, which may be empty.
	Key    []byte
	Prefix bool
	// For makes an assignment temporary, and gives a ban an end.
	For limiter.Micros
	// Temporary makes Unassign leave the permanent assignment.
	Temporary bool
	Overrides []Override
	From      calendar.Date

	// The remaining fields need format 3.

	// Network, with Prefix, restricts the scope to the keys that are Key followed by an address in it. It is canonical,
	// as ParseNetwork returns it.
	Network netip.Prefix
	// KeepFrom makes an Assign without From keep the billing date of its scope. Apply resolves it.
	KeepFrom bool
	// NoFrom stops a temporary assignment without From from inheriting the date of the assignment that it hides.
	NoFrom bool
	// InheritOverrides makes a temporary assignment inherit, from a hidden assignment of the same policy, the overrides
	// of the labels that it does not name.
	InheritOverrides bool
	// KeepUsage rejects a Set that would restart the usage of a label whose window is a day or longer. Apply resolves it.
	KeepUsage bool
}

// MinVersion returns the first format that can encode the change.
func (c *Change) MinVersion() format.Version {
	if c.getOptions() != 0 {
		return format.V3
	}
	return format.V2
}

// getName returns the name of the change's scope in a keyMap.
func (c *Change) getName() name {
	if c.Network.IsValid() {
		return new(networkNameBuffer).buildName(c.Key, encodeNetwork(c.Network))
	}
	return name{key: c.Key, prefix: c.Prefix}
}

// HasKey reports whether the change is about a key or a prefix.
func (c *Change) HasKey() bool { return c.Verb >= Assign && c.Verb <= Unban }

// Validate reports what is wrong with a change, whichever catalog it is applied to.
func (c *Change) Validate() error {
	switch {
	case c.HasKey() && (len(c.Key) > limiter.MaxKeyBytes || len(c.Key) == 0 && !c.Prefix):
		return fmt.Errorf("key must be 1 to %d bytes, not %d", limiter.MaxKeyBytes, len(c.Key))
	case c.getOptions()&^c.getValidOptions() != 0:
		return fmt.Errorf("options %#x do not apply to this change (%s)", c.getOptions()&^c.getValidOptions(), c.Verb)
	case c.Network.IsValid() && len(c.Key) > MaxNetworkPrefixBytes:
		return fmt.Errorf("the key prefix before CIDR must be at most %d bytes, not %d", MaxNetworkPrefixBytes, len(c.Key))
	case c.Network.IsValid() && c.Network != unmapNetwork(c.Network).Masked():
		return fmt.Errorf("network %s is not canonical", c.Network)
	case c.Verb > Assign:
		return nil
	case c.Verb != Assign && c.Policy.Name == Allow:
		return errors.New("policy 'allow' is built in, and cannot be changed")
	case c.Verb == Set && (len(c.Policy.Limits) == 0 || len(c.Policy.Limits) > MaxLimits):
		return fmt.Errorf("a policy has 1 to %d limits, not %d", MaxLimits, len(c.Policy.Limits))
	case len(c.Overrides) > MaxLimits:
		return fmt.Errorf("an assignment overrides at most %d limits", MaxLimits)
	}
	for i, o := range c.Overrides {
		if err := validateName("label", o.Label); err != nil {
			return err
		}
		if slices.ContainsFunc(c.Overrides[:i], func(earlier Override) bool { return earlier.Label == o.Label }) {
			return fmt.Errorf("LIMIT %s is given twice", o.Label)
		}
	}
	for i := range c.Policy.Limits {
		l := &c.Policy.Limits[i]
		if err := validateName("label", l.Label); err != nil {
			return err
		}
		if c.Policy.Find(l.Label) != l {
			return fmt.Errorf("label '%s' is given twice", l.Label)
		}
		if err := errors.Join(l.validateWindow(), l.validateFigures()); err != nil {
			return fmt.Errorf("limit '%s': %w", l.Label, err)
		}
	}
	return validateName("policy name", c.Policy.Name)
}

func (l *Limit) validateWindow() error {
	w := &l.Window
	needsLength := w.Period < calendar.Month || w.FromFirst
	if needsLength && w.Length < limiter.MinWindow || l.Algorithm != limiter.Fixed && *w != (calendar.Window{Length: w.Length}) {
		return fmt.Errorf("the window does not suit %s", l.Algorithm)
	}
	return nil
}

// An encoded change is its verb, and then:
//
//	Set             name, the count of limits, each limit
//	Delete          name
//	the other four  key, flags, duration; Assign adds name, date and overrides
const (
	flagPrefix = 1 << iota
	flagTemporary
)

// A change that has any of these options is encoded for format 3. Its verb is increased by limiter.MinV3ChangeByte and
// followed by a byte of options. With optionNetwork, an encodedNetwork follows the duration. A change without options
// has the encoding and the meaning of format 2.
const (
	optionNetwork = 1 << iota
	optionKeepFrom
	optionNoFrom
	optionInheritOverrides
	optionKeepUsage

	allOptions = 1<<iota - 1
)

func (c *Change) getOptions() byte {
	return flagIf(c.Network.IsValid(), optionNetwork) | flagIf(c.KeepFrom, optionKeepFrom) | flagIf(c.NoFrom, optionNoFrom) |
		flagIf(c.InheritOverrides, optionInheritOverrides) | flagIf(c.KeepUsage, optionKeepUsage)
}

// getValidOptions returns the options that are compatible with the change's other fields. It tolerates the options of
// an assignment in an Unassign, so that a copy of an Assign can become its removal.
func (c *Change) getValidOptions() byte {
	isAssign := c.Verb == Assign
	return flagIf(c.HasKey() && c.Prefix, optionNetwork) |
		flagIf(isAssign && c.From == 0 && !c.NoFrom, optionKeepFrom) |
		flagIf(isAssign && c.From == 0 && c.For != 0 || c.Verb == Unassign, optionNoFrom) |
		flagIf(isAssign && c.For != 0 || c.Verb == Unassign, optionInheritOverrides) |
		flagIf(c.Verb == Set, optionKeepUsage)
}

// readHeader reads the verb and the options of a change.
func readHeader(r *wire.Reader) (verb Verb, options byte) {
	verb = Verb(r.Byte())
	if verb >= limiter.MinV3ChangeByte {
		verb -= limiter.MinV3ChangeByte
		options = r.Byte()
		if options == 0 || options > allOptions {
			r.Fail()
		}
	}
	if verb > Unban || r.Err() != nil {
		r.Fail()
		return 0, 0
	}
	return verb, options
}

// maxStoredDuration has slack, as a snapshot counts from a time just before its last changes.
const maxStoredDuration = 2 * MaxDuration

// storedVariants are the variants that a limit has by itself. FromFirst is in its window.
const storedVariants = limiter.OwnCost | limiter.Shadow | limiter.Global

// Append appends the encoded change to dst.
func (c *Change) Append(dst []byte) []byte {
	if options := c.getOptions(); options != 0 {
		dst = append(dst, limiter.MinV3ChangeByte+byte(c.Verb), options)
	} else {
		dst = append(dst, byte(c.Verb))
	}
	if c.HasKey() {
		dst = append(wire.AppendBytes(dst, c.Key), flagIf(c.Prefix, flagPrefix)|flagIf(c.Temporary, flagTemporary))
		dst = wire.AppendUint(dst, c.For)
	}
	if c.Network.IsValid() {
		network := encodeNetwork(c.Network)
		dst = wire.AppendBytes(dst, network[:])
	}
	if c.Verb <= Assign {
		dst = wire.AppendBytes(dst, c.Policy.Name)
	}
	switch c.Verb {
	case Set:
		dst = wire.AppendUint(dst, len(c.Policy.Limits))
		for i := range c.Policy.Limits {
			dst = appendLimit(dst, &c.Policy.Limits[i])
		}
	case Assign:
		dst = appendOverrides(wire.AppendUint(dst, c.From), c.Overrides)
	}
	return dst
}

func flagIf(set bool, flag byte) byte {
	if set {
		return flag
	}
	return 0
}

func appendLimit(dst []byte, l *Limit) []byte {
	w := &l.Window
	dst = append(wire.AppendBytes(dst, l.Label), byte(l.Algorithm), byte(l.Variant), byte(w.Period), flagIf(w.FromFirst, 1))
	for _, n := range [...]uint64{l.Count, l.Burst, l.Cost, uint64(l.Block), uint64(w.Length), uint64(w.From)} {
		dst = wire.AppendUint(dst, n)
	}
	return wire.AppendBytes(dst, w.Zone)
}

func readLimit(r *wire.Reader) (l Limit) {
	w := &l.Window
	l.Label, l.Algorithm = string(r.Bytes(MaxNameBytes)), limiter.Algorithm(r.Uint(uint64(limiter.Leaky)))
	l.Variant, w.Period, w.FromFirst = limiter.Variant(r.Byte()), calendar.Period(r.Uint(uint64(calendar.Year))), r.Uint(1) == 1
	l.Count, l.Burst, l.Cost = r.Uint(limiter.MaxCount), r.Uint(limiter.MaxCount), r.Uint(limiter.MaxCount)
	l.Block, w.Length = readDuration(r, limiter.MaxWindow), readDuration(r, limiter.MaxWindow)
	w.From, w.Zone = readDate(r), string(r.Bytes(calendar.MaxZoneBytes))
	if l.Variant&^storedVariants != 0 {
		r.Fail()
	}
	return l
}

func readDuration(r *wire.Reader, longest limiter.Micros) limiter.Micros {
	return limiter.Micros(r.Uint(uint64(longest)))
}

func readDate(r *wire.Reader) calendar.Date { return calendar.Date(r.Uint(uint64(calendar.MaxDate))) }

// appendOverrides writes overrides last in a change or a record, so they need no count.
func appendOverrides(dst []byte, overrides []Override) []byte {
	for _, o := range overrides {
		dst = wire.AppendUint(wire.AppendUint(wire.AppendBytes(dst, o.Label), o.Count), o.Burst)
	}
	return dst
}

func readOverride(r *wire.Reader) (label []byte, count, burst uint64) {
	return r.Bytes(MaxNameBytes), r.Uint(limiter.MaxCount), r.Uint(limiter.MaxCount)
}

func readOverrides(r *wire.Reader) (overrides []Override) {
	for r.Len() > 0 {
		label, count, burst := readOverride(r)
		overrides = append(overrides, Override{string(label), count, burst})
	}
	return overrides
}

// Decode reads and validates what Append wrote. The change's Key points into data.
func Decode(data []byte) (c Change, err error) {
	r := wire.NewReader(data)
	var options byte
	c.Verb, options = readHeader(&r)
	c.KeepFrom = options&optionKeepFrom != 0
	c.NoFrom = options&optionNoFrom != 0
	c.InheritOverrides = options&optionInheritOverrides != 0
	c.KeepUsage = options&optionKeepUsage != 0
	if c.HasKey() {
		c.Key = r.Bytes(limiter.MaxKeyBytes)
		flags := r.Uint(flagPrefix | flagTemporary)
		c.Prefix, c.Temporary, c.For = flags&flagPrefix != 0, flags&flagTemporary != 0, readDuration(&r, maxStoredDuration)
	}
	if options&optionNetwork != 0 {
		if encoded := r.Bytes(encodedNetworkBytes); len(encoded) == encodedNetworkBytes {
			c.Network = (*encodedNetwork)(encoded).decode()
		}
		if !c.Network.IsValid() {
			r.Fail()
		}
	}
	if c.Verb <= Assign {
		c.Policy.Name = string(r.Bytes(MaxNameBytes))
	}
	switch c.Verb {
	case Set:
		for range r.Uint(MaxLimits) {
			c.Policy.Limits = append(c.Policy.Limits, readLimit(&r))
		}
	case Assign:
		c.From, c.Overrides = readDate(&r), readOverrides(&r)
	}
	if c.Verb == 0 || r.Len() > 0 || r.Err() != nil {
		return Change{}, wire.ErrMalformed
	}
	return c, c.Validate()
}

// maxRevision leaves a revision room in a result's Remaining.
const maxRevision = limiter.MaxCount
