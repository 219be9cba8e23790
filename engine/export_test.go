package engine

// This file is all that the tests know of the engine's internals.

// SetPause makes the batch call pause between any two accesses to shared memory.
func (b *Batch) SetPause(pause func()) { b.worker.onPause = pause }

// ShardOf returns the shard that holds a key's limiters, which is also its cursor for Keys.
func (e *Engine) ShardOf(key string) int { return shardOf(e.hash([]byte(key))) }

// TableOf returns the table that holds a key's limiters until their shard is rebuilt.
func (e *Engine) TableOf(key string) *Table { return e.shards[e.ShardOf(key)].Load() }

// Table is a shard's table.
type Table = table

// Full reports whether the table has no room for another record of 32 bytes.
func (t *table) Full() bool {
	return t.records() == t.maxRecords() || t.ArenaBytes()+32 > 8*len(t.arena)
}

// ArenaBytes returns how much of the table's arena has been handed out.
func (t *table) ArenaBytes() int { return 8 * int(uint32(t.reserved.Load())) }

// SweepShard sweeps the shard of one key as Sweep would, but with the batch's pause.
func (e *Engine) SweepShard(b *Batch, key string) { e.sweepShard(&b.worker, e.ShardOf(key)) }

// SweepShardOfID is SweepShard for the shard that holds one of a key's IDs.
func (e *Engine) SweepShardOfID(b *Batch, key, id string) {
	e.sweepShard(&b.worker, shardOf(e.receiptHash(e.hash([]byte(key)), []byte(id))))
}

// Txns returns how many transactions the engine keeps for reuse.
func (e *Engine) Txns() int { return len(*e.txns.Load()) }

func (e *Engine) sweepShard(w *worker, shard int) {
	w.begin(e, Mode{})
	defer w.end()
	w.rebuild(shard, w.current(shard), rebuildPlan{sweep: true, tight: true})
}

// HoldsMigrationState reports whether the engine has a slot index or an exporter.
func (e *Engine) HoldsMigrationState() bool {
	return e.slotIndex.Load() != nil || e.exporter.Load() != nil
}
