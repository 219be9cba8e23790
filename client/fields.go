package client

import "time"

// fields is a map in a reply. A field that is missing reads as zero.
type fields map[any]any

// fieldsOf reads a RESP3 map, or the list of pairs that stands for one in RESP2.
func fieldsOf(reply any) fields {
	if f, ok := reply.(map[any]any); ok {
		return f
	}
	f := fields{}
	for pairs := listOf(reply); len(pairs) >= 2; pairs = pairs[2:] {
		if name, ok := pairs[0].(string); ok {
			f[name] = pairs[1]
		}
	}
	return f
}

func listOf(reply any) []any {
	list, _ := reply.([]any)
	return list
}

func (f fields) text(name string) string {
	text, _ := f[name].(string)
	return text
}

func (f fields) number(name string) int64 {
	n, _ := f[name].(int64)
	return n
}

func (f fields) flag(name string) bool { return f.number(name) == 1 }

// millis reads the server's -1 as Never.
func (f fields) millis(name string) time.Duration {
	return max(time.Duration(f.number(name))*time.Millisecond, Never)
}
