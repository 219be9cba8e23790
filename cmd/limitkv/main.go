// Command limitkv is a rate-limiter server that speaks the Redis protocol. This package is
// its flags and wiring.
package main

import (
	"os"
	"runtime/debug"
	"syscall"

	"github.com/alecthomas/kong"
)

type cli struct {
	Serve       serveCommand       `cmd:"" default:"withargs" help:"Run the server. This is the default."`
	Init        initCommand        `cmd:"" help:"Make an empty data directory from which one node can found a cluster alone. Run it once."`
	Backup      backupCommand      `cmd:"" help:"Save a running server's state to a file, or to standard output."`
	Restore     restoreCommand     `cmd:"" help:"Make a fresh data directory from a backup, or from a stopped node's directory."`
	Healthcheck healthcheckCommand `cmd:"" help:"Exit with 0 if the server is ready."`

	Version kong.VersionFlag `help:"Print the version." env:"-"`
}

func main() {
	// Keys are often API keys, so no file is for anyone else to read, whichever library makes it.
	syscall.Umask(0o077)
	var flags cli
	parser := kong.Must(&flags,
		kong.Name("limitkv"),
		kong.Description("A rate-limiter server that speaks the Redis protocol.\n\n"+
			"Try: redis-cli RL.CHECK user:1 token 100 60"),
		kong.DefaultEnvars("LIMITKV"),
		kong.Vars{"version": "limitkv " + version()},
		kong.Help(helpWithServerFlags),
	)
	ctx, err := parser.Parse(os.Args[1:])
	if err == nil && ctx.Selected() == parser.Model.DefaultCmd {
		flags.Serve.configureLogging()
	}
	// This precedes a parse error, which a misspelt variable may have caused.
	warnAboutUnknownVariables(parser.Model.Node, os.Environ())
	parser.FatalIfErrorf(err)
	ctx.FatalIfErrorf(ctx.Run())
}

// helpWithServerFlags follows the list of commands with the flags of the default one.
func helpWithServerFlags(options kong.HelpOptions, ctx *kong.Context) error {
	if ctx.Selected() != nil && len(ctx.Args) > 0 && ctx.Args[0] == ctx.Selected().Name {
		return kong.DefaultHelpPrinter(options, ctx)
	}
	root, err := kong.Trace(ctx.Kong, nil)
	if err != nil {
		return err
	}
	root.Path = root.Path[:1]
	ctx.Model.Flags = append(ctx.Model.Flags, ctx.Model.DefaultCmd.Flags...)
	options.Compact, options.FlagsLast = true, true
	return kong.DefaultHelpPrinter(options, root)
}

// version is the module's, as the go command recorded it.
func version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
