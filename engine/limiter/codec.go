package limiter

import (
	"cmp"

	"github.com/limitkv/limitkv/internal/format"
	"github.com/limitkv/limitkv/internal/wire"
)

// An encoded op is a byte with its kind and these flags, its key, and then what the
// flags announce. The single node's log and Raft entries both hold ops in this form.
const (
	opKind  = 1<<3 - 1
	opMore  = 1 << 3
	opRule  = 1 << 4 // algorithm, window, limits, calendar; otherwise those of the op before
	opCost  = 1 << 5 // otherwise 1
	opID    = 1 << 6 // ID and Keep
	opBlock = 1 << 7

	// opExtended, in the place of the kind, says that the first byte is followed by two varints:
	// the kind, and the flags below. What those announce comes last. V1 has no such op.
	opExtended = opKind
)

const (
	extPressure = 1 << iota
	extOffset
	extChange
	extCharging
	extAnyOf
	extStandalone
	extRefund
	extDryRun
	extKnown = 1<<iota - 1
)

// ruleVariant, in the byte of a rule's algorithm, says that a variant and a phase end the rule.
const ruleVariant = 1 << 7

// resultGranted, in the first byte of a result, says that Granted ends the result.
const resultGranted = 1 << 6

// extended reports whether extensions has any flag to return, and is quicker to ask.
func (op *Op) extended() bool {
	return op.Pressure != Roomy || op.Charging != Exact || op.AnyOf || op.Standalone || op.DryRun || op.Refund || op.Offset != 0 || len(op.Change) > 0
}

func (op *Op) extensions() uint64 {
	return bit(op.Pressure != Roomy)*extPressure | bit(op.Offset != 0)*extOffset | bit(len(op.Change) > 0)*extChange |
		bit(op.Charging != Exact)*extCharging | bit(op.AnyOf)*extAnyOf | bit(op.Standalone)*extStandalone | bit(op.Refund)*extRefund | bit(op.DryRun)*extDryRun
}

// Encoder writes ops, leaving out a rule that repeats. The zero Encoder starts a run of
// ops that a zero Decoder can read.
type Encoder struct{ rule Rule }

// Append appends ops to dst.
func (e *Encoder) Append(dst []byte, ops []Op) []byte {
	for ; len(ops) > 0; ops = ops[1:] {
		op := &ops[0]
		if op.Kind == Check && !op.More && op.Cost == 1 && len(op.ID) == 0 && op.Block == 0 && !op.extended() && op.Rule.Equal(&e.rule) {
			// Most ops have none of the flags.
			dst = wire.AppendBytes(append(dst, byte(Check)), op.Key)
		} else {
			dst = e.appendOp(dst, op)
		}
	}
	return dst
}

func (e *Encoder) appendOp(dst []byte, op *Op) []byte {
	start, more := len(dst), byte(bit(op.More))*opMore
	extended := op.extended() || op.Kind >= opExtended
	if extended {
		dst = appendUints(append(dst, opExtended|more), uint64(op.Kind), op.extensions())
	} else {
		dst = append(dst, byte(op.Kind)|more)
	}
	dst = wire.AppendBytes(dst, op.Key)
	if !op.Rule.Equal(&e.rule) {
		e.rule = op.Rule
		dst[start] |= opRule
		dst = appendRule(dst, &op.Rule)
	}
	if op.Cost != 1 {
		dst[start] |= opCost
		dst = wire.AppendUint(dst, op.Cost)
	}
	if len(op.ID) > 0 {
		dst[start] |= opID
		dst = wire.AppendUint(wire.AppendBytes(dst, op.ID), op.Keep)
	}
	if op.Block != 0 {
		dst[start] |= opBlock
		dst = wire.AppendUint(dst, op.Block)
	}
	if extended {
		dst = appendExtensions(dst, op)
	}
	return dst
}

func appendExtensions(dst []byte, op *Op) []byte {
	ext := op.extensions()
	if ext&extPressure != 0 {
		dst = append(dst, byte(op.Pressure))
	}
	if ext&extOffset != 0 {
		dst = wire.AppendUint(dst, op.Offset+MaxWallOffset)
	}
	if ext&extChange != 0 {
		dst = wire.AppendBytes(dst, op.Change)
	}
	if ext&extCharging != 0 {
		dst = append(dst, byte(op.Charging))
	}
	return dst
}

func appendRule(dst []byte, r *Rule) []byte {
	dst = AppendLimits(wire.AppendUint(append(dst, byte(r.Algorithm)|byte(bit(r.hasVariant()))*ruleVariant), r.Window), r.Limit, r.Capacity)
	dst = wire.AppendBytes(dst, r.calendarName(format.V1)) // The name is kept as the caller spelled it.
	if r.Calendar != nil {
		for _, bound := range r.Calendar.Bounds {
			dst = wire.AppendUint(dst, bound)
		}
	}
	if r.hasVariant() {
		dst = appendVariant(dst, r)
	}
	return dst
}

// Decoder reads what an Encoder wrote. It fails on anything that ValidateGroup refuses.
type Decoder struct {
	// Version is the format of the input. Zero means the latest.
	Version format.Version

	rule Rule
}

// Group appends the next op, or group of ops, to ops. Keys and IDs point into r's buffer.
func (d *Decoder) Group(r *wire.Reader, ops []Op) []Op {
	start := len(ops)
	// One op more than a group may have is enough to refuse it.
	for more := true; more && len(ops)-start <= MaxGroup; more = ops[len(ops)-1].More {
		ops = append(ops, Op{Cost: 1})
		d.read(r, &ops[len(ops)-1])
	}
	if r.Err() != nil || validateGroup(ops[start:], cmp.Or(d.Version, format.Latest)) != nil {
		r.Fail()
		return ops[:start]
	}
	return ops
}

func (d *Decoder) read(r *wire.Reader, op *Op) {
	flags := r.Byte()
	op.Kind, op.More = Kind(flags&opKind), flags&opMore != 0
	var ext uint64
	if op.Kind == opExtended {
		if d.Version == format.V1 {
			r.Fail()
		}
		op.Kind, ext = Kind(r.Uint(uint64(lastKind))), r.Uint(extKnown)
	}
	op.Key = r.Bytes(MaxKeyBytes)
	if flags&opRule != 0 {
		d.rule = readRule(r)
		if d.Version == format.V1 && d.rule.hasVariant() {
			r.Fail()
		}
	}
	op.Rule = d.rule
	if flags&opCost != 0 {
		op.Cost = r.Uint(MaxCount)
	}
	if flags&opID != 0 {
		op.ID, op.Keep = r.Bytes(MaxIDBytes), Micros(r.Uint(uint64(MaxWindow)))
	}
	if flags&opBlock != 0 {
		op.Block = Micros(r.Uint(uint64(MaxWindow)))
	}
	if ext&extPressure != 0 {
		op.Pressure = Pressure(r.Uint(uint64(NoGrowth)))
	}
	if ext&extOffset != 0 {
		op.Offset = Micros(r.Uint(uint64(2*MaxWallOffset))) - MaxWallOffset
	}
	if ext&extChange != 0 {
		op.Change = r.Bytes(MaxReshardBytes)
	}
	if ext&extCharging != 0 {
		op.Charging = Charging(r.Byte())
	}
	op.AnyOf, op.Standalone, op.Refund = ext&extAnyOf != 0, ext&extStandalone != 0, ext&extRefund != 0
	op.DryRun = ext&extDryRun != 0
}

func readRule(r *wire.Reader) Rule {
	head := r.Byte()
	rule := Rule{Algorithm: Algorithm(head &^ ruleVariant), Window: Micros(r.Uint(uint64(MaxWindow)))}
	rule.Limit, rule.Capacity = readLimits(r)
	if name := r.Bytes(maxCalendarBytes); len(name) > 0 {
		rule.Calendar = NewCalendar(string(name), [...]Micros{ReadTime(r), ReadTime(r), ReadTime(r), ReadTime(r)})
	}
	if head&ruleVariant != 0 {
		rule.Variant, rule.Phase = readVariant(r)
	}
	return rule
}

// AppendResults appends results: for each, status<<1 | allowed and then its four numbers.
func AppendResults(dst []byte, results []Result) []byte {
	for i := range results {
		dst = appendResult(dst, &results[i])
	}
	return dst
}

func appendResult(dst []byte, r *Result) []byte {
	dst = append(dst, byte(r.Status)<<1|byte(bit(r.Allowed))|byte(bit(r.Granted != 0))*resultGranted)
	dst = wire.AppendUint(wire.AppendUint(dst, r.Limit), r.Remaining)
	dst = wire.AppendUint(wire.AppendUint(dst, r.Wait-Never), r.Reset)
	if r.Granted != 0 {
		dst = wire.AppendUint(dst, r.Granted)
	}
	return dst
}

// ReadResults fills results from data, which must hold exactly that many.
func ReadResults(data []byte, results []Result) error {
	r := wire.NewReader(data)
	for i := range results {
		results[i] = readResult(&r)
	}
	if r.Len() > 0 {
		r.Fail()
	}
	return r.Err()
}

func readResult(r *wire.Reader) Result {
	head := r.Byte()
	result := Result{
		Status: Status(head &^ resultGranted >> 1), Allowed: head&1 == 1,
		Limit: r.Uint(MaxCount), Remaining: r.Uint(MaxCount), Wait: ReadTime(r) + Never, Reset: ReadTime(r),
	}
	if head&resultGranted != 0 {
		result.Granted = r.Uint(MaxCount)
	}
	if int(result.Status) >= Statuses {
		r.Fail()
	}
	return result
}
