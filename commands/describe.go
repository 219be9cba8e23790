package commands

import (
	"maps"
	"slices"
	"strings"
)

// describeCommands is COMMAND.
func describeCommands(s *session, args [][]byte) error {
	sub := "info"
	if len(args) > 0 {
		sub = lower(args[0])
	}
	names := slices.Sorted(maps.Keys(s.server.commands))
	if len(args) > 1 {
		names = names[:0]
		for _, name := range args[1:] {
			names = append(names, lower(name))
		}
	}
	switch {
	case sub == "count" && len(args) == 1:
		s.out.Int(int64(len(names)))
	case sub == "list" && len(args) == 1:
		s.out.Texts(names...)
	case sub == "info":
		s.out.Array(len(names))
		for _, name := range names {
			s.writeCommandInfo(s.server.commands[name])
			s.conn.SendIfLarge()
		}
	case sub == "docs":
		names = slices.DeleteFunc(names, func(name string) bool { return s.server.commands[name] == nil })
		s.out.Map(len(names))
		for _, name := range names {
			s.out.Text(name)
			s.writeCommandDocs(s.server.commands[name])
			s.conn.SendIfLarge()
		}
	default:
		return errSubcommand("command", args)
	}
	return nil
}

func (s *session) writeCommandInfo(cmd *command) {
	if cmd == nil {
		s.out.Null()
		return
	}
	var first, last int64
	if cmd.flags&oneKey != 0 {
		first, last = 1, 1
	} else if cmd.flags&allKeys != 0 {
		first, last = 1, -1
	}
	kind := "readonly"
	if cmd.flags&writes != 0 {
		kind = "write"
	}
	s.out.Array(10)
	s.out.IntField(cmd.name, int64(cmd.arity))
	s.writeFlags(kind)
	s.out.Int(first)
	s.out.Int(last)
	s.out.Int(first) // The step between keys.
	for range 4 {    // ACL categories, tips, key specifications and subcommands.
		s.out.Array(0)
	}
}

func (s *session) writeFlags(flags ...string) {
	s.out.Set(len(flags))
	for _, flag := range flags {
		s.out.Status(flag)
	}
}

func (s *session) writeCommandDocs(cmd *command) {
	group := "server"
	if strings.Contains(cmd.name, ".") {
		group = "limiter"
	}
	hints := hintsFor(cmd.syntax)
	s.out.Map(3)
	s.out.TextField("summary", cmd.summary)
	s.out.TextField("group", group)
	s.out.Text("arguments")
	s.out.Array(len(hints))
	for _, h := range hints {
		kind, fields := "string", 3
		if h.name == "key" {
			kind = "key"
		}
		if h.keywordOnly {
			kind = "pure-token"
		}
		if h.keyword != "" {
			fields++
		}
		s.out.Map(fields)
		s.out.TextField("name", h.name)
		s.out.TextField("type", kind)
		if h.keyword != "" {
			s.out.TextField("token", h.keyword)
		}
		s.out.Text("flags")
		s.writeFlags(h.flags...)
	}
}

// hint is one argument as COMMAND DOCS gives it.
type hint struct {
	keyword, name string
	keywordOnly   bool
	flags         []string
}

func hintsFor(syntax string) (hints []hint) {
	var h hint
	for _, word := range strings.Fields(syntax) {
		if strings.HasPrefix(word, "[") {
			h.flags = append(h.flags, "optional")
		}
		if strings.Contains(word, "...") {
			h.flags = append(h.flags, "multiple")
		}
		h.name = strings.Trim(word, "[].")
		if h.name == strings.ToUpper(h.name) {
			h.keyword, h.name, h.keywordOnly = h.name, strings.ToLower(h.name), strings.HasSuffix(word, "]")
			if !h.keywordOnly {
				continue
			}
		}
		hints, h = append(hints, h), hint{}
	}
	return hints
}
