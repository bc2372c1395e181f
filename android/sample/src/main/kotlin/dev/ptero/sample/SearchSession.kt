package dev.ptero.sample

import dev.ptero.EmbedOptions
import dev.ptero.Embedder
import dev.ptero.RemoteModel
import kotlinx.coroutines.CoroutineScope
import kotlinx.coroutines.Dispatchers
import kotlinx.coroutines.channels.Channel
import kotlinx.coroutines.flow.MutableStateFlow
import kotlinx.coroutines.flow.update
import kotlinx.coroutines.launch
import java.io.File

/** Model-written. */
val NOTES =
    listOf(
        "The spare key is under the blue flowerpot.",
        "Dentist on Tuesday at half past nine.",
        "Boil the lentils for twenty minutes, then add the lemon.",
        "The train to the airport leaves from platform four.",
        "Change the bicycle's brake pads before winter.",
    )

data class SearchState(
    val status: String = "",
    /** The best match first. */
    val notes: List<String>,
    val query: String? = null,
)

/** Sorts notes by their meaning, with the embedding model of a catalog, which is closed with this. */
class SearchSession(
    catalogUrl: String,
    folder: File,
    scope: CoroutineScope,
    notes: List<String> = NOTES,
) : AutoCloseable {
    val state = MutableStateFlow(SearchState(notes = notes))
    private val queries = Channel<String>(Channel.CONFLATED)

    private val job =
        scope.launch(Dispatchers.IO) {
            showingFailure(::show) {
                val remote = RemoteModel(catalogUrl, folder)
                remote.open(Embedder::load) { show(describe(it)) }.use { delivered ->
                    val embedder = delivered.value
                    val vectors = notes.zip(embedder.embed(notes, optionsFor(embedder, "document")))
                    show(delivered.npuFailure?.let { "On the CPU: ${it.message}" } ?: "On the NPU")
                    for (query in queries) showingFailure(::show) { rank(embedder, query, vectors) }
                }
            }
        }

    fun search(query: String) {
        queries.trySend(query)
    }

    override fun close() = job.cancel()

    private fun rank(
        embedder: Embedder,
        query: String,
        vectors: List<Pair<String, FloatArray>>,
    ) {
        val wanted = embedder.embed(listOf(query), optionsFor(embedder, "query")).single()
        val ranked = vectors.sortedByDescending { (_, vector) -> vector.indices.sumOf { 1.0 * vector[it] * wanted[it] } }
        state.update { it.copy(notes = ranked.map { (note, _) -> note }, query = query) }
    }

    /** Some models want to be told which of the two a text is. */
    private fun optionsFor(
        embedder: Embedder,
        prompt: String,
    ): EmbedOptions = EmbedOptions().normalize().let { if (prompt in embedder.prompts) it.promptName(prompt) else it }

    private fun show(status: String) = state.update { it.copy(status = status) }
}
