package dev.ptero

import dev.ptero.sample.ChatSession
import dev.ptero.sample.SearchSession
import kotlinx.coroutines.flow.first
import kotlinx.coroutines.runBlocking
import kotlinx.coroutines.withTimeout
import org.junit.Assert.assertEquals
import org.junit.Assert.assertTrue
import org.junit.Test
import java.io.File

/** The sample app without its screens, with the toys `letters.pte` and `sighted.pte` in the working folder. */
class SampleTest {
    private fun serving(name: String) = CatalogServer().apply { publish(null, File(name).readBytes()) }

    @Test
    fun theSearchPutsTheNearestNoteFirst() =
        serving("letters.pte").use { server ->
            runBlocking {
                SearchSession(server.url, File("app"), this, listOf("aaaa", "zzzz", "mmmm")).use { session ->
                    session.search("zzz")
                    val found = withTimeout(PATIENCE) { session.state.first { it.query != null } }
                    assertEquals("zzzz", found.notes[0])
                    assertTrue(found.status, "On the CPU" in found.status)
                }
            }
        }

    @Test
    fun theChatAnswersAboutAPicture() =
        serving("sighted.pte").use { server ->
            runBlocking {
                ChatSession(server.url, File("app"), this).use { session ->
                    session.send("What?", Picture.fromPixels(1, 1, intArrayOf(-1)))
                    val answered = withTimeout(PATIENCE) { session.state.first { it.lines[1].startsWith("Ok") } }
                    assertEquals("What?", answered.lines[0])
                }
            }
        }

    private companion object {
        const val PATIENCE = 120_000L
    }
}
