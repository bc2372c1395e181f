package dev.ptero.sample

import android.app.Application
import android.os.Bundle
import androidx.activity.ComponentActivity
import androidx.activity.compose.setContent
import androidx.activity.viewModels
import androidx.compose.foundation.layout.Column
import androidx.compose.foundation.layout.Row
import androidx.compose.foundation.layout.padding
import androidx.compose.foundation.layout.safeDrawingPadding
import androidx.compose.material3.Button
import androidx.compose.material3.MaterialTheme
import androidx.compose.material3.Text
import androidx.compose.material3.TextField
import androidx.compose.runtime.Composable
import androidx.compose.runtime.getValue
import androidx.compose.runtime.mutableStateOf
import androidx.compose.runtime.saveable.rememberSaveable
import androidx.compose.runtime.setValue
import androidx.compose.ui.Modifier
import androidx.compose.ui.unit.dp
import androidx.lifecycle.AndroidViewModel
import androidx.lifecycle.viewModelScope

/** Keeps the model loaded while the screen turns. */
class SampleViewModel(
    application: Application,
) : AndroidViewModel(application) {
    private val folder = application.noBackupFilesDir

    var session by mutableStateOf<AutoCloseable?>(null)
        private set

    fun chat(url: String) = start(ChatSession(url, folder, viewModelScope))

    fun search(url: String) = start(SearchSession(url, folder, viewModelScope))

    private fun start(next: AutoCloseable) {
        session?.close()
        session = next
    }
}

class MainActivity : ComponentActivity() {
    private val viewModel: SampleViewModel by viewModels()

    override fun onCreate(savedInstanceState: Bundle?) {
        super.onCreate(savedInstanceState)
        setContent { MaterialTheme { SampleScreen(viewModel) } }
    }
}

@Composable
fun SampleScreen(viewModel: SampleViewModel) {
    var url by rememberSaveable { mutableStateOf("http://localhost:8000/model.catalog.json") }
    Column(Modifier.safeDrawingPadding().padding(16.dp)) {
        TextField(url, { url = it }, label = { Text("The catalog's URL") }, singleLine = true)
        Row {
            Button({ viewModel.chat(url.trim()) }) { Text("Chat") }
            Button({ viewModel.search(url.trim()) }) { Text("Search") }
        }
        when (val session = viewModel.session) {
            is ChatSession -> ChatScreen(session)
            is SearchSession -> SearchScreen(session)
        }
    }
}
