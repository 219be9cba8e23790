package commands

import (
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/micros"
	"github.com/limitkv/limitkv/resp"
)

// fields is a map in a reply, for those whose size is not known until they are complete.
type fields []field

// field has one of three kinds of value: a list if that is set, else text if isText is, else a number.
type field struct {
	name, text string
	number     int64
	list       []fields
	isText     bool
}

func (f *fields) text(name, value string) {
	*f = append(*f, field{name: name, text: value, isText: true})
}

func (f *fields) number(name string, value int64) { *f = append(*f, field{name: name, number: value}) }

func (f *fields) flag(name string, set bool) { f.number(name, oneIf(set)) }

func (f *fields) textIfSet(name, value string) {
	if value != "" {
		f.text(name, value)
	}
}

func (f *fields) numberIfSet(name string, value int64) {
	if value != 0 {
		f.number(name, value)
	}
}

func (f *fields) listIfSet(name string, list []fields) {
	if len(list) > 0 {
		*f = append(*f, field{name: name, list: list})
	}
}

// variant adds what sets a limiter apart from a plain one with the same window.
func (f *fields) variant(v limiter.Variant) {
	f.numberIfSet("own_cost", oneIf(v&limiter.OwnCost != 0))
	f.numberIfSet("shadow", oneIf(v&limiter.Shadow != 0))
	f.numberIfSet("global", oneIf(v&limiter.Global != 0))
}

func (f fields) write(out *resp.Writer) {
	out.Map(len(f))
	for i := range f {
		switch field := &f[i]; {
		case field.list != nil:
			out.Text(field.name)
			out.Array(len(field.list))
			for _, item := range field.list {
				item.write(out)
			}
		case field.isText:
			out.TextField(field.name, field.text)
		default:
			out.IntField(field.name, field.number)
		}
	}
}

func oneIf(set bool) int64 {
	if set {
		return 1
	}
	return 0
}

// millis rounds up, and keeps limiter.Never as -1.
// millis names package micros because the compiler inlines Ceil, and so avoids a division, only where that is imported.
func millis(d micros.Micros) int64 { return d.Ceil(micros.Millisecond) }
