// Package engine keeps the states of all limiters in a concurrent table, and executes ops on them.
// The arithmetic is in package limiter. The engine does no I/O and has no clock of its own.
//
// # One op
//
// An op reads the records it names into views (view.go), lets limiter.Decide change those private
// copies, and publishes the change by compare-and-swap (commit.go). If it loses a race it starts
// again. shortcut.go does the same for the commonest op with less work. Only the rare ops that
// concern the whole engine, such as Flush, take a lock.
//
// A key's hash picks a shard, and each shard has one table (table.go). Remembered IDs are records
// too, in shards of their own. A record is an immutable header and one mutable word. A plain window
// or bucket is packed into the word, and an ID into the word and the bytes after its header (word.go).
// Any other state is immutable on the heap, and the record's overflow points to it. Records are never
// removed from a table: growth, shrinking and expiry build a new one (rebuild.go).
//
// When several Raft groups share the keys, each engine serves some hash slots (ownership.go), which
// migrate by logged ops (reshard.go, migration.go, exporter.go; export.go at format 2). Elsewhere, a
// shard and a slot are parts of the table.
//
// # What each atomic protects
//
//   - A slot is set once, from 0 to a record's handle, after the header is written. A new record is
//     empty, which equals an absent one, so inserting changes no answer.
//   - A word holds a state until its overflowed bit is set. From then on the overflow does. A
//     transaction puts its mark in whichever of the two holds the state.
//   - A frozen table takes no write that its rebuild could miss. The table's flag is set first and
//     stops records found afterwards. Then each word or overflow gets a bit that fails any swap.
//   - A transaction's count of users keeps it from being reused while anyone may act on it.
//   - Engine.now only grows, and an op reads it after its records. So an op never meets a state or
//     a sweep from its own future.
//   - Engine.sequence is drawn after a write has read its records and before it swaps them. Sequence
//     numbers therefore order the writes to each record, and replaying in that order gives the same
//     state. Two low bits, which flip at each cut and each Flush, place those in the same order.
//   - Engine.working counts the workers, so that a cut or a Flush can wait for those that began
//     before it. Workers never wait in turn.
//
// # Why there is no ABA
//
// Only charges and new IDs are stored in a word. A charge adds to a count or a debt, or opens a later
// window, and an ID's word is set once, so a word never returns to a value it had. Everything else goes
// through the overflow: refunds, resets, and the members of a group that are not charged. Each write
// there stores a new pointer, and the collector does not reuse an address that somebody holds. A word
// or an overflow goes back to an old value only when a transaction aborts, and then its state has
// not changed.
//
// # How helping ends
//
// Whoever meets half-done work finishes it. A transaction (txn.go) claims records in one global
// order and aborts if another holds one, so finishing it never requires finishing another. A
// rebuild copies frozen records, so each helper can do all of it alone in bounded time, and the
// first to publish wins. No op depends on another goroutine running again.
//
// # How a snapshot is exact
//
// A cut flips the sequence's cut bit, and every write stamps its record with the bit it drew. A
// record with the old stamp is thus as it was at the cut. Whoever changes the stamp owns that state:
// the scan, which saves it, or a writer, which hands it to the scan (snapshot.go). Meanwhile rebuilds
// drop nothing that was live at the cut, and a Flush leaves the old tables to the scan. Records are
// saved as they stand at the cut's time, without what has expired or been forgotten, so the saved
// records do not depend on what has been swept, packed or moved to an overflow.
package engine
