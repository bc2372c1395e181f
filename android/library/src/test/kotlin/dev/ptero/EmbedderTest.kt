package dev.ptero

import org.junit.Assert.assertEquals
import org.junit.Assert.assertTrue
import org.junit.Test
import java.io.File

/** With the toys `letters.pte`, which counts letters, and `scorer.pte` in the working folder. */
class EmbedderTest {
    private val file = File("letters.pte")

    @Test
    fun textsBecomeVectorsAndALongOneIsCutOnlyOnRequest() {
        val embedder = Embedder.load(file)
        assertEquals(listOf(28, 48), listOf(embedder.dimensions, embedder.maxTokens))
        assertEquals(mapOf("query" to "q: "), embedder.prompts)
        val texts = listOf("aab", "b".repeat(50))
        assertFails<ContextExceededException>("index 1") { embedder.embed(texts) }
        assertFails<InvalidOptionException>("query") { embedder.embed(texts, EmbedOptions().promptName("other")) }
        val found = embedder.embed(texts, EmbedOptions().dimensions(2).truncate())
        assertEquals(listOf(listOf(2f, 1f), listOf(0f, 46f)), found.map { it.toList() })
        assertEquals(listOf(0, 4), found.truncated)
        assertTrue(embedder.embed(emptyList()).isEmpty())
        embedder.close()
        assertFails<ClosedException>("closed") { embedder.embed(texts) }
    }

    @Test
    fun documentsAreRankedAndTheWrongFileIsNamed() {
        Embedder.loadNpuElseTwin(File("absent.pte"), File("scorer.pte")).use { reranker ->
            assertTrue(reranker.isReranker && reranker.npuFailure is ModelFileException)
            assertEquals(listOf(Ranked(1, 197f), Ranked(0, -2f)), reranker.rerank("x", listOf("b", "aa")))
            assertFails<ModelFileException>("a reranker") { reranker.embed(listOf("a")) }
        }
        assertFails<ModelFileException>("an embedding model") { Model.load(file) }
    }
}
