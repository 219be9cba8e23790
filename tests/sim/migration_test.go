package sim

// migrationChunkBytes makes a slot with a few hundred records take dozens of chunks.
const migrationChunkBytes = 1024
